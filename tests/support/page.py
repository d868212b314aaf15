"""Reading the report in a browser."""

TOTALS = ("flops", "macs", "traffic", "peak_memory", "weight_bytes", "parameters")
NODE_FIGURES = ("flops", "macs", "traffic", "weight_bytes", "peak_memory")


def number(text):
    return int(text.removesuffix(" bytes").replace(",", "").replace("\N{EN DASH}", "0"))


def totals(page):
    return dict(zip(TOTALS, map(number, page.locator("#totals .exact").all_text_contents()), strict=True))


def expected(analysis):
    return {key: getattr(analysis, key) for key in TOTALS}


def field(page, name):
    return page.get_by_role("textbox", name=name, exact=True)


def resize(page, **sizes):
    for name, size in sizes.items():
        field(page, name).fill(str(size))


def cells(page, table):
    rows = page.locator(f"{table} tbody tr")
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))")


def is_marked_invalid(page):
    return page.locator("#totals-title .not-valid").is_visible()
