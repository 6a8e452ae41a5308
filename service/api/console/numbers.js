// Numbers as text. An integer is never rounded, and nothing is rounded into looking like one.

const isDouble = (dtype) => !/^(b?float(8.*|16|32))$/.test(dtype);

// From a reply, where NaN and the infinities are text, and a large integer is a BigInt.
export const read = (value) => (typeof value === "string" ? Number(value) : value);
export const isFinite = (value) => typeof value === "bigint" || Number.isFinite(value);

const plain = (value) =>
  Math.abs(value) >= 2 ** 53 || (value && Math.abs(value) < 1e-4)
    ? value.toExponential()
    : String(value);

// The shortest text that gives this value again in its type.
export function exact(value, dtype = "float64") {
  if (!Number.isFinite(value)) return String(value);
  if (Object.is(value, -0)) return "-0";
  if (isDouble(dtype) || Number.isSafeInteger(value)) return plain(value);
  for (let digits = 1; digits < 9; digits++) {
    const short = Number(value.toPrecision(digits));
    if (Math.fround(short) === value) return plain(short);
  }
  return plain(Number(value.toPrecision(9)));
}

// Trailing zeros stay, so 1000.001 reads "1000.00" and not "1000".
export function rounded(value, digits, dtype) {
  const full = exact(value, dtype);
  if (!Number.isFinite(value) || Number.isSafeInteger(value)) return full;
  const whole = Math.floor(Math.log10(Math.abs(value) + 0.5)) + 1;
  const text = full.includes("e")
    ? value.toExponential(digits - 1)
    : value.toPrecision(Math.max(digits, whole + 1));
  return text.length < full.length ? text : full;
}

// Texts with as few digits as tell all different values apart.
export function apart(values, dtype, least = 4) {
  const different = new Set(values.map((value) => exact(value, dtype))).size;
  for (let digits = least; digits < 17; digits++) {
    const texts = values.map((value) => rounded(value, digits, dtype));
    if (new Set(texts.map((text, i) => meaning(text, values[i]))).size === different) return texts;
  }
  return values.map((value) => exact(value, dtype));
}

// "1.000" and "1" differ as texts, but do not tell their values apart.
const meaning = (text, value) => (Number.isFinite(value) && value ? Number(text) : text);

// As JSON.stringify, which refuses a BigInt.
export function literal(value) {
  if (typeof value === "bigint" || typeof value === "number") return exact(value);
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const pairs = Object.entries(value).map(([key, item]) => `${literal(key)}: ${literal(item)}`);
  return `{${pairs.join(", ")}}`;
}
