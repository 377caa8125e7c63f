"""The little Markdown that the pages need."""


def table(headings, rows):
    def line(cells):
        return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(headings), "|" + "---|" * len(headings), *map(line, rows)])


def code(*words):
    return ", ".join(f"`{word}`" for word in words if word != "")


def link(heading, text=None):
    """To a heading of the same page."""
    kept = "".join(c for c in heading.lower() if c.isalnum() or c in " -_")
    return f"[{text or heading}](#{kept.replace(' ', '-')})"


def span(low, high):
    if low is None:
        return "" if high is None else f"at most {high}"
    return f"at least {low}" if high is None else f"{low} to {high}"
