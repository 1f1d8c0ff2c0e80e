"""Jobs: from prompts to an ordered dataset, through a journal."""
