// Cost by module, which opens level by level down to its nodes, and by operator within the open module.

const BARS_SHOWN = 8;
const INNER_BARS_SHOWN = 4;

function grouped(parts, nameOf) {
  return [...Map.groupBy(parts, nameOf)].map(([name, parts]) => ({ name, parts }));
}

// The costliest first. A part that has no nodes stands for the weights that none reads.
function ranked(groups, point, figure) {
  const read = ({ figures, names }) => {
    const { value, atLeast } = point.read(figures[figure.at]);
    return { value: value && value * BigInt(names.length || 1), atLeast, count: names.length };
  };
  return groups
    .map((group) => ({ ...group, ...addUp(group.parts.map(read)) }))
    .sort((a, b) => compare(b.value, a.value));
}

function byName(groups) {
  return groups.sort((a, b) => NATURAL.compare(a.name, b.name));
}

function nodesOf(parts) {
  return parts.flatMap((part) =>
    part.names.length
      ? part.names.map((name) => ({ name, isNode: true, parts: [{ ...part, names: [name] }] }))
      : [{ name: part.operator, parts: [part] }],
  );
}

// The path that all these parts start with, so that a level with one entry takes no click.
function sharedPath(parts) {
  const first = parts[0].path;
  const end = first.findIndex((name, at) => parts.some(({ path }) => path[at] !== name));
  return end < 0 ? first : first.slice(0, end);
}

// The modules `depth` levels down. `inside` gives a module's own, and works them out once.
function modulesOf(parts, depth) {
  const modules = grouped(parts, ({ path }) => path[depth]).map(({ name, parts }) => {
    const path = name === undefined ? parts[0].path : sharedPath(parts);
    const hasModules = parts.some((part) => part.path.length > path.length);
    let inner = null;
    const inside = hasModules ? () => (inner ??= modulesOf(parts, path.length)) : null;
    return { name: path.join("."), path, parts, own: name === undefined, inside };
  });
  return byName(modules);
}

function barTable(container, page) {
  let whole = false;

  function toggle() {
    whole = !whole;
    page.draw();
    container.querySelector(".more").focus();
  }

  return (title, unranked, point, figure, labelOf) => {
    const groups = ranked(unranked, point, figure);
    const total = addUp(groups).value;
    let isLong = false;

    // A module that holds over two thirds would be a lone long bar, so its own modules follow it, indented.
    // It keeps its row, or its siblings would seem to outrank it.
    function lines(siblings, depth) {
      const most = depth ? INNER_BARS_SHOWN : BARS_SHOWN;
      const rest = siblings.length > most + 1 ? siblings.slice(most) : [];
      isLong ||= rest.length > 0;
      const shown = whole || !rest.length ? siblings : [...siblings.slice(0, most), { ...addUp(rest), rest }];
      return shown.flatMap((group) => {
        const opens = group.inside && 3n * group.value > 2n * total;
        return [row(group, depth), ...(opens ? lines(ranked(group.inside(), point, figure), depth + 1) : [])];
      });
    }

    function row(group, depth) {
      const bar = html("div", { class: group.parts ? "fill" : "fill rest" });
      bar.style.width = `${(100 * Number(group.value)) / Number(total || 1n)}%`;
      const label = group.parts
        ? labelOf(group)
        : button(`${exact(group.rest.length)} others`, toggle, { class: "link more" });
      const name = html("div", {}, label);
      name.style.paddingLeft = `${depth}em`;
      return html(
        "tr",
        { "data-depth": depth },
        html("th", { scope: "row" }, name, html("div", { class: "track" }, bar)),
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
      html("table", { class: "bars" }, html("thead", {}, head), html("tbody", {}, ...lines(groups, 0))),
    );
    if (whole && isLong) container.append(button("Show fewer", toggle, { class: "link more" }));
  };
}

// The paths that lead to a module. A number goes with the name before it: `layers.0`.
function trailTo(path) {
  return [[], ...path.map((_, at) => path.slice(0, at + 1)).filter(({ length }) => !/^\d+$/.test(path[length]))];
}

function breakdownView(model, page) {
  const drawModules = barTable(byId("modules"), page);
  const drawOperators = barTable(byId("operators"), page);
  const measure = byId("measure");
  const summed = model.figures.filter(({ key }) => key !== "peak_memory");
  measure.append(...summed.map(({ key, title }) => new Option(title, key)));
  measure.addEventListener("change", () => page.change({ figure: measure.value }));
  let rows = null;

  function go(path, own = false) {
    page.change({ module: path.join("."), own: own ? "1" : "", from: "" });
    byId("crumbs").lastChild.focus();
  }

  function crumbs(open, own) {
    const trail = trailTo(open);
    const all = trail.map((path, at) =>
      link(at ? path.slice(trail[at - 1].length).join(".") : "Whole model", () => go(path)),
    );
    if (own) all.push(link("its own nodes", () => go(open, true)));
    all.at(-1).ariaCurrent = "location";
    return all;
  }

  function showNode(name) {
    page.change({ search: name, from: "" });
    byId("search").focus();
  }

  function moduleLabel({ name, isNode, path, own }) {
    if (!path) return isNode ? link(name, () => showNode(name)) : name;
    const below = path.slice(rows.open.length).join(".");
    const label = !own ? below : path.length ? `${below} (its own nodes)`.trim() : "(no module)";
    return link(label, () => go(path, own));
  }

  function rowsFor(variant, state) {
    const open = state.module ? state.module.split(".") : [];
    const parts = variant.parts
      .map((place) => model.parts[place])
      .filter(({ path }) => isInScope(path.join("."), state));
    const isLast = parts.every(({ path }) => path.length === open.length);
    const modules = isLast ? byName(nodesOf(parts)) : modulesOf(parts, open.length);
    return { open, isLast, modules, operators: byName(grouped(parts, ({ operator }) => operator)) };
  }

  return (point, state) => {
    const figure = model.figure[showChoice(measure, state.figure, OPENING.figure)];
    const key = [point.variant, state.module, state.own];
    if (!rows?.key.every((each, at) => each === key[at])) rows = { key, ...rowsFor(point.variant, state) };
    drawModules(rows.isLast ? "Node" : "Module", rows.modules, point, figure, moduleLabel);
    drawOperators("Operator", rows.operators, point, figure, ({ name }) => html("span", {}, ...breakable(name)));
    byId("crumbs").replaceChildren(...crumbs(rows.open, state.own));
    byId("operator-scope").replaceChildren(...breakable(scopeText(state)));
  };
}
