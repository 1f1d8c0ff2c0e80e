"""The HTML shell, charts and histograms that the dataset and benchmark reports share."""
