// Cost by module, which opens level by level, and by operator within the open module.

const BARS_SHOWN = 8;

function readPart([module, operator, count, ...figures]) {
  return { path: module ? module.split(".") : [], operator, count, figures };
}

function addUp(name, readings) {
  const group = { name, value: 0n, count: 0, atLeast: false };
  for (const { value, count, atLeast } of readings) {
    group.value += value ?? 0n;
    group.count += count;
    group.atLeast ||= atLeast || value === null;
  }
  return group;
}

// The dearest first. Each group keeps its members.
function grouped(parts, nameOf, read) {
  const members = new Map();
  for (const part of parts) {
    const name = nameOf(part);
    if (!members.has(name)) members.set(name, []);
    members.get(name).push(part);
  }
  return [...members]
    .map(([name, parts]) => ({ ...addUp(name, parts.map(read)), parts }))
    .sort((a, b) => compare(b.value, a.value) || a.name.localeCompare(b.name, "en", { numeric: true }));
}

// The path that all these parts start with, so that a level with one entry takes no click.
function sharedPath(parts) {
  const first = parts[0].path;
  const end = first.findIndex((name, at) => parts.some(({ path }) => path[at] !== name));
  return end < 0 ? first : first.slice(0, end);
}

function barTable(container, title, page) {
  let whole = false;

  function toggle() {
    whole = !whole;
    page.draw();
    container.querySelector(".more").focus();
  }

  return (groups, figure, labelOf) => {
    const total = addUp("", groups).value;
    const rest = groups.length > BARS_SHOWN + 1 ? groups.slice(BARS_SHOWN) : [];
    const shown = whole || !rest.length ? groups : [...groups.slice(0, BARS_SHOWN), addUp("", rest)];
    const longest = Math.max(1, ...shown.map(({ value }) => Number(value)));

    function row(group) {
      const bar = html("div", { class: group.parts ? "fill" : "fill rest" });
      bar.style.width = `${(100 * Number(group.value)) / longest}%`;
      const label = group.parts ? labelOf(group) : button(`${exact(rest.length)} others`, toggle, { class: "link more" });
      return html(
        "tr",
        {},
        html("th", { scope: "row" }, label, bar),
        html("td", { class: "quiet" }, exact(group.count)),
        html("td", { title: exactReading(group, figure) }, roundedReading(group, figure)),
        html("td", { class: "quiet" }, share(group.value, total)),
      );
    }

    const head = html("tr", {}, ...[title, "Nodes", figure.title, "Share"].map((text) => html("th", { scope: "col" }, text)));
    container.replaceChildren(html("table", { class: "bars" }, html("thead", {}, head), html("tbody", {}, ...shown.map(row))));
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

  function moduleLabel({ name, parts }) {
    const depth = trail.at(-1).length;
    if (name === "") return html("span", { class: "quiet" }, depth ? "(its own nodes)" : "(no module)");
    const path = sharedPath(parts);
    return button(path.slice(depth).join("."), () => go([...trail, path]), { class: "link" });
  }

  return (point) => {
    const [figure, open] = [model.figure[measure.value], trail.at(-1)];
    const inside = ({ path }) => open.every((name, at) => path[at] === name);
    const parts = point.variant.parts.map((place) => allParts[place]).filter(inside);
    const read = ({ figures, count }) => ({ ...point.read(figures[figure.at]), count });
    drawModules(grouped(parts, ({ path }) => path[open.length] ?? "", read), figure, moduleLabel);
    drawOperators(grouped(parts, ({ operator }) => operator, read), figure, ({ name }) => html("span", {}, name));
    byId("crumbs").replaceChildren(...trail.map(crumb));
    byId("operator-scope").textContent = open.length ? `In ${open.join(".")}` : "In the whole model";
  };
}
