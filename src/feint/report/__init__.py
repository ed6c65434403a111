"""Run folders as words, tables and one HTML page. Nothing here imports torch or a task."""

from feint.report.findings import verdict
from feint.report.page import table_html, write_report
from feint.report.results import table
from feint.report.terminal import text_tables

__all__ = ["table", "table_html", "text_tables", "verdict", "write_report"]
