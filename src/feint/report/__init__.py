"""Run folders as words, tables and one HTML page. Nothing here imports torch or a task."""

from feint.report.corruptions import corruption_tables
from feint.report.findings import verdict
from feint.report.page import table_html, write_report
from feint.report.results import table

__all__ = ["corruption_tables", "table", "table_html", "verdict", "write_report"]
