"""The study's report: HTML pages, figures, tables and result files."""
