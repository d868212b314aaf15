// The nearest sizes at which the model runs, below and above, as the command line offers them.

const MOST_REMEDIES = 4;
const NEIGHBOURS = Array.from({ length: 256 }, (_, at) => BigInt(at + 1));
const POWERS_OF_TWO = Array.from({ length: 8 }, (_, at) => 512n << BigInt(at));

// Likely sizes of one symbol, the nearest first: its neighbours, what closes a requirement's gap, and round numbers.
function candidates(point, name, direction) {
  const now = point.sizes.get(name);
  const unmet = point.requirements.filter(({ holds }) => !holds);
  const gaps = unmet.flatMap(({ relations }) => relations.map(([, gap]) => point.value(gap) ?? 0n));
  const toRound = POWERS_OF_TWO.map((power) => (direction < 0n ? now % power : power - (now % power)));
  const steps = new Set([...NEIGHBOURS, ...toRound, ...gaps.map((gap) => larger(gap, -gap))]);
  const sizes = [...steps].sort(compare).map((step) => now + direction * step);
  return sizes.filter((size) => size > 0n && size !== now && size <= LARGEST_SIZE);
}

function nearest(point, name, direction, isBetter) {
  const size = candidates(point, name, direction).find((size) => isBetter(point.with(name, size)));
  return size === undefined ? null : point.with(name, size);
}

// One symbol after another, each mending some requirement and breaking none.
function mendedInTurn(point, names, direction) {
  if (point.valid) return point;
  const broken = new Set(point.broken.map(({ text }) => text));
  const isBetter = (next) =>
    next.valid || (next.broken.length < broken.size && next.broken.every(({ text }) => broken.has(text)));
  for (const way of [direction, -direction]) {
    for (const name of names) {
      const next = nearest(point, name, way, isBetter);
      if (next) return mendedInTurn(next, names, direction);
    }
  }
  return null;
}

// Each is a list of symbols with their new sizes.
function remedies(point) {
  const named = new Set(point.requirements.flatMap(({ holds, names }) => (holds ? [] : names)));
  const follower = point.model.symbols.find(({ name }) => named.has(name) && !point.wanted.has(name));
  const suspects = point.model.symbols.filter(
    ({ name }) => point.wanted.has(name) && (follower || named.has(name) || point.zeros.includes(name)),
  );
  const names = suspects.map(({ name }) => name);
  const directions = [-1n, 1n];
  const alone = names.flatMap((name) => directions.map((way) => nearest(point, name, way, ({ valid }) => valid)));
  const found = alone.some(Boolean) ? alone : directions.map((way) => mendedInTurn(point, names, way));
  const changes = found
    .filter(Boolean)
    .map(({ wanted }) => suspects.map((symbol) => ({ ...symbol, size: wanted.get(symbol.name) })))
    .map((all) => all.filter(({ name, size }) => size !== point.wanted.get(name)));
  const distinct = new Map(changes.map((each) => [each.map(({ name, size }) => `${name}=${size}`).join(), each]));
  return [...distinct.values()].slice(0, MOST_REMEDIES);
}
