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

function reachOf(page, name) {
  const usual = larger(1024n, 128n * (page.opening.sizes.get(name) || USUAL_UNKNOWN));
  return smaller(larger(usual, page.point.sizes.get(name) ?? 0n), LARGEST_SIZE);
}

// The size itself is a stop too, so that a key moves from 300 to 256 or to 320.
function stopsWith(size, top) {
  return [...new Set([...stopsUpTo(top), size])].sort(compare);
}

function readSize(text) {
  const digits = text.trim().replace(/(?<=\d)[,_ ](?=\d{3}\b|\d{3}_)/g, "");
  return /^\d+$/.test(digits) && BigInt(digits) <= LARGEST_SIZE ? BigInt(digits) : null;
}

// A field that changes the page as the reader types. `changesFor` gives the changes that a text asks for, or else null,
// and `complaint` what to say of such a text. `keys` are the parts of the state that it changes.
function typedField(page, { keys, changesFor, complaint, attributes }) {
  let before = null; // the state when the typing began
  let typedIn = null; // the state that the last key led to, in which the field keeps its text and its complaint
  let isTyping = false;
  let shown = "";
  const field = html("input", { type: "text", autocomplete: "off", input: typed, blur: left, ...attributes });
  const mistake = html("p", { class: "mistake", role: "alert" });

  // On the way to `4k` the field holds `4`, which must not be what stays.
  function typed() {
    const text = field.value;
    before ??= Object.fromEntries(keys.map((key) => [key, page.state[key]]));
    const changes = changesFor(text);
    isTyping = true;
    page.change(changes ?? before, field);
    isTyping = false;
    typedIn = page.state;
    complain(changes || !text.trim() ? "" : complaint(text));
  }

  function left() {
    before = null;
    field.value = shown;
    field.ariaInvalid = false;
  }

  function complain(text) {
    field.ariaInvalid = text !== "";
    say(mistake, text);
  }

  function show(text) {
    shown = text;
    if (isTyping || typedIn === page.state) return;
    [field.value, before] = [text, null];
    complain("");
  }

  return { field, mistake, show };
}

// A field for the amount of memory that the state holds as `key`. An amount also makes the changes in `displaced`.
function budgetField(page, id, key, displaced = {}) {
  return typedField(page, {
    keys: [key, ...Object.keys(displaced)],
    changesFor: (text) =>
      !text.trim() ? { [key]: "" } : readBudget(text) === null ? null : { [key]: text.trim(), ...displaced },
    complaint: (text) => `“${text}” is not an amount with its unit, such as 24GiB or 24GB.`,
    attributes: { id, placeholder: "e.g. 24GiB" },
  });
}

// A field and a slider for one size, from `least` to `most`. `resized` gives the changes that set it.
function sizeControl(page, { label, least = 0n, most = LARGEST_SIZE, keys, resized }, ...extras) {
  let size = null;
  let stops = [];
  const { field, mistake, show } = typedField(page, {
    keys,
    changesFor(text) {
      const typed = readSize(text);
      return typed !== null && least <= typed && typed <= most ? resized(typed) : null;
    },
    complaint(text) {
      const range = readSize(text) === null && !/^\d+$/.test(text) ? "such as 4096" : `from ${least} to ${exact(most)}`;
      return `“${text}” is not a whole number ${range}. The size stays ${exact(size)}.`;
    },
    attributes: { inputmode: "numeric" },
  });
  const range = html("input", {
    type: "range",
    "aria-label": label,
    autocomplete: "off",
    input: () => page.show(resized(stops[range.valueAsNumber])),
    change: () => page.remember(field),
  });
  const remark = html("p", { class: "quiet" });
  const title = html("span", {}, ...breakable(label));
  const element = html("div", { class: "size" }, html("label", {}, title, field), range, mistake, remark, ...extras);

  function draw(now, top, remarks) {
    size = now;
    stops = stopsWith(size, top).filter((stop) => stop >= least);
    range.max = stops.length - 1;
    range.value = stops.indexOf(size);
    range.ariaValueText = exact(size);
    show(String(size));
    remark.replaceChildren(...breakable(remarks.filter(Boolean).join(", ")));
  }

  return { element, field, draw };
}

function slider({ name, label, axis, follows }, page) {
  let reach = 0n; // it only grows, or the track would change under the pointer
  const follow = follows ? button(`Follow ${follows.text}`, letFollow, { class: "link" }) : null;
  const control = sizeControl(page, { label, keys: ["sizes", "insisted"], resized }, follow);

  function resized(size) {
    const isUnknown = page.point.unknowns.some((unknown) => unknown.name === name);
    return { sizes: new Map(page.state.sizes).set(name, size), insisted: isUnknown ? name : "" };
  }

  function letFollow() {
    page.change({ sizes: new Map([...page.state.sizes].filter(([each]) => each !== name)) });
    control.field.focus();
  }

  function draw(point, unknown) {
    reach = larger(reach, reachOf(page, name));
    const isFollowing = follows && !point.wanted.has(name);
    if (follow) follow.hidden = isFollowing;
    const most = unknown && (unknown.high === null ? "No bound" : `At most ${exact(unknown.high)}`);
    const bound = unknown && `${most}, from ${point.model.titleOf(unknown.node)}`;
    const remarks = [axis, isFollowing && `follows ${follows.text}`, bound];
    control.draw(point.sizes.get(name), larger(unknown?.high ?? reach, 0n), remarks);
  }

  return { element: control.element, draw };
}

function slidersView(model, page) {
  const symbols = model.symbols.map((symbol) => slider(symbol, page));
  byId("symbols").append(...symbols.map(({ element }) => element));
  const weighty = new Set(model.figures.flatMap((figure) => madeUpIn(page.opening, figure)).map(({ name }) => name));
  const unknowns = new Map();
  for (const unknown of model.variants.flatMap((variant) => variant.unknowns ?? [])) {
    if (unknowns.has(unknown.name)) continue;
    unknowns.set(unknown.name, slider(unknown, page));
    byId(weighty.has(unknown.name) ? "unknowns" : "minor-unknowns").append(unknowns.get(unknown.name).element);
  }
  byId("reset").addEventListener("click", () => page.change({ sizes: model.start, insisted: "" }));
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
    const minor = point.unknowns.filter(({ name }) => !weighty.has(name)).length;
    byId("unknown-sizes").hidden = point.unknowns.length === 0;
    byId("minor-unknowns").hidden = minor === 0;
    byId("minor-count").textContent = `${exact(minor)} that hardly ${minor === 1 ? "matters" : "matter"}`;
    const held = ({ name, text, size }) =>
      html(
        "p",
        { class: "held" },
        html("code", {}, ...breakable(`${name} = ${text}`)),
        html("b", {}, exact(point.value(size))),
      );
    byId("held").replaceChildren(...model.held.map(held));
  };
}
