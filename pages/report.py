"""How was this week?"""

from kernwatch.web import report
from kernwatch.web.shell import run_page

run_page("report", report.draw, report.PARAMETERS)
