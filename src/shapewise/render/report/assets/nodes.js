// The table of nodes: searched and sorted whole, and drawn a page at a time.

const PAGE_LENGTH = 15;

function nodeColumns(model) {
  const byText = (at) => () => (a, b) => NATURAL.compare(model.nodes[a][at], model.nodes[b][at]);
  const ofFigure = (key, title = model.figure[key].title) => ({
    title,
    figure: model.figure[key],
    order(point) {
      const values = model.nodes.map((_, node) => point.value(point.placeAt(node, model.figure[key])) ?? -1n);
      return (a, b) => compare(values[a], values[b]);
    },
  });
  return [
    { title: "#", order: () => (a, b) => a - b },
    { title: "Node", order: byText(0) },
    { title: "Operator", order: byText(1) },
    { title: "Output shapes" },
    ...["flops", "macs", "traffic", "weight_bytes"].map((key) => ofFigure(key)),
    ofFigure("peak_memory", "Live"),
  ];
}

function shapeText(point, [formula, type, dims]) {
  return dims ? `${type}[${dims.map((place) => point.value(place) ?? "?").join(",")}]` : formula;
}

function shapeLines(point, shape) {
  const [numbers, formula] = [shapeText(point, shape), shape[0]];
  const line = (text, kind) => html("code", { class: kind, title: text }, ...breakable(text));
  return numbers === formula ? [line(numbers, null)] : [line(numbers, null), line(formula, "quiet")];
}

function figureCell(point, node, figure, notation) {
  const place = point.placeAt(node, figure);
  const reading = point.read(place);
  if (reading.value === 0n && !reading.atLeast) return html("td", { class: "number quiet" }, "–");
  if (notation === "formulas" && figure.key !== "peak_memory") {
    return html("td", { class: "number formula" }, html("code", {}, ...breakable(point.formula(place))));
  }
  const text = notation === "rounded" ? roundedReading(reading, figure) : worded(reading, exact);
  return html("td", { class: "number", title: exactReading(reading, figure) }, text);
}

function nodesView(model, page) {
  const [table, search, notation] = [byId("nodes"), byId("search"), byId("notation")];
  const columns = nodeColumns(model);
  const names = model.nodes.map((parts) => parts.join(" ").toLowerCase());
  let sorted = columns.find(({ figure }) => figure?.key === "flops");
  let descending = true;
  let first = 0;

  function turnTo(node) {
    first = node;
    draw(page.point);
  }

  function sortBy(column) {
    descending = column === sorted ? !descending : Boolean(column.figure);
    sorted = column;
    turnTo(0);
  }

  function matching(point) {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const shapes = new Map(); // by row, which most nodes share with others
    function shapesOf(node) {
      const row = point.variant.rows[node];
      if (!shapes.has(row)) {
        shapes.set(
          row,
          point
            .shapesAt(node)
            .map((shape) => `${shape[0]} ${shapeText(point, shape)}`)
            .join(" ")
            .toLowerCase(),
        );
      }
      return shapes.get(row);
    }
    return [...names.keys()].filter((node) =>
      words.every((word) => names[node].includes(word) || shapesOf(node).includes(word)),
    );
  }

  function row(point, node) {
    const [name, operator] = model.nodes[node];
    return html(
      "tr",
      {},
      html("td", { class: "quiet" }, exact(node + 1)),
      html("th", { scope: "row" }, ...breakable(name), html("span", { class: "narrow quiet" }, operator)),
      html("td", {}, operator),
      html("td", { class: "shapes" }, ...point.shapesAt(node).flatMap((shape) => shapeLines(point, shape))),
      ...columns.filter(({ figure }) => figure).map(({ figure }) => figureCell(point, node, figure, notation.value)),
    );
  }

  function draw(point) {
    const order = sorted.order(point);
    const nodes = matching(point).sort(descending ? (a, b) => order(b, a) : order);
    if (first >= nodes.length) first = 0;
    const shown = nodes.slice(first, first + PAGE_LENGTH);
    table.tBodies[0].replaceChildren(...shown.map((node) => row(point, node)));
    for (const [at, column] of columns.entries()) {
      heads[at].ariaSort = column !== sorted ? null : descending ? "descending" : "ascending";
    }
    const range = `${exact(first + 1)}–${exact(first + shown.length)} of ${exact(nodes.length)}`;
    say(byId("page"), nodes.length ? range : "No node matches.");
    // Not `disabled`, which would drop the keyboard's focus on reaching the last page.
    byId("previous").ariaDisabled = first === 0;
    byId("next").ariaDisabled = first + PAGE_LENGTH >= nodes.length;
  }

  const heads = columns.map((column) => {
    const label = column.order ? button(column.title, () => sortBy(column), { class: "link" }) : column.title;
    return html("th", { scope: "col", class: column.figure ? "number" : null }, label);
  });
  table.tHead.rows[0].append(...heads);
  search.addEventListener("input", () => turnTo(0));
  notation.addEventListener("change", () => turnTo(first));
  for (const [id, step] of [
    ["previous", -PAGE_LENGTH],
    ["next", PAGE_LENGTH],
  ]) {
    byId(id).addEventListener("click", () => byId(id).ariaDisabled === "true" || turnTo(first + step));
  }
  return draw;
}
