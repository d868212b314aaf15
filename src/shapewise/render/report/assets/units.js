// Numbers as people read them, in the units of the command line.

const COUNT_UNITS = ["", "k", "M", "G", "T", "P", "E"];
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const NATURAL = new Intl.Collator("en", { numeric: true });
const GROUPED = new Intl.NumberFormat("en-US");

const exact = (number) => (number === null ? "?" : GROUPED.format(number));

function rounded(number, inBytes) {
  const [base, units] = inBytes ? [1024, BYTE_UNITS] : [1000, COUNT_UNITS];
  for (const [power, unit] of units.entries()) {
    const value = Number(number) / base ** power;
    const size = Math.abs(value);
    if (size < base - 0.5) return `${value.toFixed(power && (size < 9.995) + (size < 99.95))} ${unit}`.trim();
  }
  return `${Number(number).toExponential(2)} ${units[0]}`.trim();
}

const tickLabel = (number, inBytes) => rounded(number, inBytes).replace(/\.0+\b|(\.\d)0\b/, "$1");

// A reading is {value, atLeast}, with a value of null where its formula has none.
function worded({ value, atLeast }, write) {
  if (value === null || (atLeast && value === 0n)) return "unknown";
  return (atLeast ? "at least " : "") + write(value);
}

const roundedReading = (reading, figure) => worded(reading, (value) => rounded(value, figure.bytes));
const exactReading = (reading, figure) => worded(reading, (value) => exact(value) + (figure.bytes ? " bytes" : ""));

function share(part, whole) {
  if (!(part > 0n && whole > 0n)) return "–";
  return 1000n * part < whole ? "<0.1%" : `${((100 * Number(part)) / Number(whole)).toFixed(1)}%`;
}

function addUp(readings) {
  const sum = { value: 0n, count: 0, atLeast: false };
  for (const { value, count = 0, atLeast } of readings) {
    sum.value += value ?? 0n;
    sum.count += count;
    sum.atLeast ||= atLeast || value === null;
  }
  return sum;
}
