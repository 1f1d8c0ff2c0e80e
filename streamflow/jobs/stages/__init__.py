"""The stages that follow `read_prompts`. Each function here makes a stage for `Flow.pipe`."""
