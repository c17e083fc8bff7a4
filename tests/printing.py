"""Tables as perf_report prints them."""


def printed(title, *csv_lines):
    rows = [[str(at - 1) if at else "", *line.split(",")] for at, line in enumerate(csv_lines)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.rjust, row, widths)) for row in rows)
    return [title and f"{title}:", *lines]
