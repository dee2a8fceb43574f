"""Parts of pages that the text summaries print too."""
