// A slider and an exact field for each symbol and unknown.

const LARGEST_SIZE = 2n ** 63n - 1n;

// Four stops to each doubling, so that 224, 384 and 512 are among them.
function stopsUpTo(top) {
  const stops = [];
  for (let size = 0n, step = 1n; size < top; size += step) {
    if (size === 8n * step) step *= 2n;
    stops.push(size);
  }
  return [...stops, top];
}

function reachOf(point, name) {
  const usual = larger(1024n, 128n * (point.model.start.get(name) || USUAL_UNKNOWN));
  return smaller(larger(usual, point.sizes.get(name)), LARGEST_SIZE);
}

function readSize(text) {
  const digits = text.trim().replace(/(?<=\d)[,_ ](?=\d{3}\b|\d{3}_)/g, "");
  return /^\d+$/.test(digits) && BigInt(digits) <= LARGEST_SIZE ? BigInt(digits) : null;
}

function slider({ name, label }, page) {
  let stops = [];
  let reach = 0n; // it only grows, or the track would change under the pointer
  const field = html("input", { type: "text", inputmode: "numeric", autocomplete: "off", input: typed, blur: restore });
  const range = html("input", { type: "range", "aria-label": label, input: slid });
  const mistake = html("p", { class: "mistake", role: "alert" });
  const remark = html("p", { class: "quiet" });
  const element = html(
    "div",
    { class: "size" },
    html("label", {}, html("span", {}, label), field),
    range,
    mistake,
    remark,
  );

  function slid() {
    page.resize(name, stops[range.valueAsNumber]);
  }

  function typed() {
    const size = readSize(field.value);
    complain(size === null);
    if (size !== null) page.resize(name, size);
  }

  function complain(wrong) {
    field.setAttribute("aria-invalid", wrong);
    say(mistake, wrong ? "A size is a whole number from 0 to 2⁶³−1." : "");
  }

  function restore() {
    field.value = page.point.sizes.get(name);
    complain(false);
  }

  function draw(point, unknown) {
    const size = point.sizes.get(name);
    reach = larger(reach, reachOf(point, name));
    stops = stopsUpTo(larger(unknown?.high ?? reach, 0n));
    range.max = stops.length - 1;
    range.value = stops.findLastIndex((stop) => stop <= size);
    range.setAttribute("aria-valuetext", exact(size));
    if (readSize(field.value) !== size) restore();
    if (unknown) {
      remark.textContent = `${unknown.high === null ? "No bound" : `At most ${exact(unknown.high)}`} · ${unknown.node}`;
      remark.title = `${unknown.text}, from ${unknown.node}`;
    }
  }

  return { element, draw };
}

// Those that move the most traffic first, since a model may have dozens that hardly matter.
function byInfluence(unknowns, point) {
  const traffic = (name, size) => point.with(name, size, name).total(point.model.figure.traffic).value ?? 0n;
  const influence = new Map(unknowns.map(({ name }) => [name, traffic(name, USUAL_UNKNOWN) - traffic(name, 1n)]));
  return unknowns.toSorted((a, b) => compare(influence.get(b.name), influence.get(a.name)));
}

function slidersView(model, page) {
  const symbols = model.symbols.map((symbol) => slider(symbol, page));
  byId("symbols").append(...symbols.map(({ element }) => element));
  const unknowns = new Map();
  for (const unknown of byInfluence(
    model.variants.flatMap((variant) => variant.unknowns ?? []),
    page.point,
  )) {
    if (!unknowns.has(unknown.name)) unknowns.set(unknown.name, slider(unknown, page));
  }
  byId("unknowns").append(...[...unknowns.values()].map(({ element }) => element));
  byId("reset").addEventListener("click", page.reset);
  if (symbols.length + unknowns.size === 0) {
    byId("reset").hidden = true;
    byId("symbols").append(html("p", { class: "quiet" }, "Every size is fixed."));
  }

  return (point) => {
    for (const { draw } of symbols) draw(point);
    for (const [name, { element, draw }] of unknowns) {
      const unknown = point.unknowns.find((each) => each.name === name);
      element.hidden = !unknown;
      if (unknown) draw(point, unknown);
    }
    byId("unknown-sizes").hidden = point.unknowns.length === 0;
    const held = ({ name, text, size }) =>
      html("p", { class: "held" }, html("code", {}, `${name} = ${text}`), html("b", {}, exact(point.value(size))));
    byId("held").replaceChildren(...model.held.map(held));
  };
}
