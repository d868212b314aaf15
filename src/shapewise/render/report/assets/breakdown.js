// Cost by module, which opens level by level, and by operator within the open module.

const BARS_SHOWN = 8;

function readPart([module, operator, count, ...figures]) {
  return { path: module ? module.split(".") : [], operator, count, figures };
}

function addUp(readings) {
  const sum = { value: 0n, count: 0, atLeast: false };
  for (const { value, count, atLeast } of readings) {
    sum.value += value ?? 0n;
    sum.count += count;
    sum.atLeast ||= atLeast || value === null;
  }
  return sum;
}

function grouped(parts, nameOf) {
  return [...Map.groupBy(parts, nameOf)].map(([name, parts]) => ({ name, parts }));
}

// The dearest first.
function ranked(groups, point, figure) {
  const read = ({ figures, count }) => {
    const { value, atLeast } = point.read(figures[figure.at]);
    return { value, atLeast, count };
  };
  return groups
    .map((group) => ({ ...group, ...addUp(group.parts.map(read)) }))
    .sort((a, b) => compare(b.value, a.value) || NATURAL.compare(a.name, b.name));
}

// The path that all these parts start with, so that a level with one entry takes no click.
function sharedPath(parts) {
  const first = parts[0].path;
  const end = first.findIndex((name, at) => parts.some(({ path }) => path[at] !== name));
  return end < 0 ? first : first.slice(0, end);
}

// The modules `depth` levels down. One that `dominates` would be a lone long bar, so its own modules stand for it.
function modulesOf(parts, depth, dominates) {
  return grouped(parts, ({ path }) => path[depth]).flatMap(({ name, parts }) => {
    const path = name === undefined ? parts[0].path : sharedPath(parts);
    const opens = parts.some((part) => part.path.length > path.length) && dominates(parts);
    return opens
      ? modulesOf(parts, path.length, dominates)
      : [{ name: path.join("."), path, parts, own: name === undefined }];
  });
}

function barTable(container, title, page) {
  let whole = false;

  function toggle() {
    whole = !whole;
    page.draw();
    container.querySelector(".more").focus();
  }

  return (groups, figure, labelOf) => {
    const total = addUp(groups).value;
    const rest = groups.length > BARS_SHOWN + 1 ? groups.slice(BARS_SHOWN) : [];
    const shown = whole || !rest.length ? groups : [...groups.slice(0, BARS_SHOWN), addUp(rest)];

    function row(group) {
      const bar = html("div", { class: group.parts ? "fill" : "fill rest" });
      bar.style.width = `${(100 * Number(group.value)) / Number(total || 1n)}%`;
      const label = group.parts
        ? labelOf(group)
        : button(`${exact(rest.length)} others`, toggle, { class: "link more" });
      return html(
        "tr",
        {},
        html("th", { scope: "row" }, label, html("div", { class: "track" }, bar)),
        html("td", { class: "quiet" }, exact(group.count)),
        html("td", { title: exactReading(group, figure) }, roundedReading(group, figure)),
        html("td", { class: "quiet" }, share(group.value, total)),
      );
    }

    const head = html(
      "tr",
      {},
      ...[title, "Nodes", figure.title, "Share"].map((text) => html("th", { scope: "col" }, text)),
    );
    container.replaceChildren(
      html("table", { class: "bars" }, html("thead", {}, head), html("tbody", {}, ...shown.map(row))),
    );
    if (whole && rest.length) container.append(button("Show fewer", toggle, { class: "link more" }));
  };
}

function breakdownView(model, page) {
  const allParts = model.parts.map(readPart);
  const drawModules = barTable(byId("modules"), "Module", page);
  const drawOperators = barTable(byId("operators"), "Operator", page);
  const measure = byId("measure");
  const summed = model.figures.filter(({ key }) => key !== "peak_memory");
  measure.append(...summed.map(({ key, title }) => new Option(title, key, false, key === "flops")));
  measure.addEventListener("change", page.draw);
  const opening = page.point;
  let rows = null;
  let trail = [[]]; // the paths that were opened, outermost first

  function go(to) {
    trail = to;
    page.draw();
    byId("crumbs").lastChild.focus();
  }

  function crumb(path, at) {
    const label = at ? path.slice(trail[at - 1].length).join(".") : "Whole model";
    const current = at === trail.length - 1 ? "location" : null;
    return button(label, () => go(trail.slice(0, at + 1)), { class: "link", "aria-current": current });
  }

  function moduleLabel({ path, own }) {
    const name = path.slice(trail.at(-1).length).join(".");
    if (own) return html("span", {}, path.length ? `${name} (its own nodes)`.trim() : "(no module)");
    return button(name, () => go([...trail, path]), { class: "link" });
  }

  // The rows are chosen at the opening sizes, so that they stay the same while a slider moves.
  function rowsFor(variant, open, figure) {
    const parts = variant.parts
      .map((place) => allParts[place])
      .filter(({ path }) => open.every((name, at) => path[at] === name));
    const weigh = (parts) => ranked([{ parts }], opening, figure)[0].value;
    const whole = weigh(parts);
    const modules = modulesOf(parts, open.length, (some) => 3n * weigh(some) > 2n * whole);
    return { variant, open, figure, modules, operators: grouped(parts, ({ operator }) => operator) };
  }

  return (point) => {
    const [figure, open] = [model.figure[measure.value], trail.at(-1)];
    if (rows?.variant !== point.variant || rows.open !== open || rows.figure !== figure)
      rows = rowsFor(point.variant, open, figure);
    drawModules(ranked(rows.modules, point, figure), figure, moduleLabel);
    drawOperators(ranked(rows.operators, point, figure), figure, ({ name }) => name);
    byId("crumbs").replaceChildren(...trail.map(crumb));
    byId("operator-scope").textContent = open.length ? `In ${open.join(".")}` : "In the whole model";
  };
}
