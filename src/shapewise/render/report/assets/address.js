// The page's state in the fragment of its address, so that a reload, Back and a link all give the same view.
// Only what differs from the opening view is written: `#at.seq=128&module=layers.0`.

const SIZE_KEY = "at.";
const FOLLOWS = "follow";
const OPENING = {
  insisted: "",
  figure: "flops",
  module: "",
  own: "",
  along: "",
  search: "",
  sort: "",
  form: "",
  from: "",
  view: "",
  batch: "",
  context: "",
  device: "",
  memory: "",
  budget: "",
  devices: "",
};

// Whether the model has that view, or takes that setting. The other keys take any text.
function takes({ engine }, key, text) {
  if (key === "view") return text === "graph" || (text === "serving" && engine !== null);
  if (key === "budget") return readBudget(text) !== null;
  return !engine?.readers[key] || engine.readers[key](text) !== null;
}

// `ignored` lists the entries that this model cannot take.
function readAddress(model) {
  const state = { ...OPENING, sizes: new Map(model.start), ignored: [] };
  const known = [...model.symbols, ...model.variants.flatMap(({ unknowns }) => unknowns ?? [])];
  for (const [key, text] of new URLSearchParams(location.hash.slice(1))) {
    const symbol = known.find(({ name }) => SIZE_KEY + name === key);
    if (Object.hasOwn(OPENING, key) && takes(model, key, text)) state[key] = text;
    else if (symbol?.follows && text === FOLLOWS) state.sizes.delete(symbol.name);
    else if (symbol && readSize(text) !== null) state.sizes.set(symbol.name, readSize(text));
    else state.ignored.push(`${key}=${text}`);
  }
  return state;
}

function addressOf(model, state) {
  const entries = new URLSearchParams();
  for (const name of new Set([...model.start.keys(), ...state.sizes.keys()])) {
    const size = state.sizes.get(name);
    if (size !== model.start.get(name)) entries.set(SIZE_KEY + name, size ?? FOLLOWS);
  }
  for (const [key, usual] of Object.entries(OPENING)) if (state[key] !== usual) entries.set(key, state[key]);
  return `#${entries}`;
}
