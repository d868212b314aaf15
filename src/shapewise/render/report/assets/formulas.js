// Exact arithmetic over the table of formulas that tables.py writes.

const smaller = (a, b) => (a < b ? a : b);
const larger = (a, b) => (a > b ? a : b);
const compare = (a, b) => (a < b ? -1 : a > b ? 1 : 0);

// BigInt's own division rounds toward zero.
function floorDivide(numerator, denominator) {
  if (denominator === 0n) return null;
  const roundedUp = numerator % denominator !== 0n && numerator < 0n !== denominator < 0n;
  return numerator / denominator - (roundedUp ? 1n : 0n);
}

const OPERATIONS = {
  atLeast: ([known]) => known,
  quotient: ([numerator, denominator]) => floorDivide(numerator, denominator),
  min: (values) => values.reduce(smaller),
  max: (values) => values.reduce(larger),
};

function readFormulas(entries) {
  const term = ([count, ...factors]) => ({ count: BigInt(count), factors });
  return entries.map(([kind, ...operands]) => ({ kind, operands: kind === "sum" ? operands.map(term) : operands }));
}

// Gives a formula's value by its place, working each out once. It is null where the formula divides by zero.
function evaluator(formulas, sizes) {
  const known = new Map();

  function sum(terms) {
    let total = 0n;
    for (const { count, factors } of terms) {
      let product = count;
      for (const place of factors) {
        const factor = value(place);
        if (factor === null) return null;
        product *= factor;
      }
      total += product;
    }
    return total;
  }

  function compute({ kind, operands }) {
    if (kind === "symbol") return sizes.get(operands[0]) ?? null;
    if (kind === "sum") return sum(operands);
    const values = operands.map(value);
    return values.includes(null) ? null : OPERATIONS[kind](values);
  }

  function value(place) {
    let result = known.get(place);
    if (result === undefined) known.set(place, (result = compute(formulas[place])));
    return result;
  }

  return value;
}
