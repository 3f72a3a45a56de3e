// Numbers and names as text. A frame gives null for "not measured", and "nan" or "inf" as text.

const formatWith = (options) => {
  const { format } = new Intl.NumberFormat("en-US", options);
  return (value) => {
    if (value == null) return "–";
    return typeof value === "string" ? value.replace("nan", "NaN") : format(value);
  };
};

export const whole = formatWith({ maximumFractionDigits: 0 });
export const decimal = formatWith({ minimumFractionDigits: 1, maximumFractionDigits: 1 });
const significant = formatWith({ minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
const oneDigit = formatWith({ maximumSignificantDigits: 1 });
const roundedDown = formatWith({ maximumFractionDigits: 2, roundingMode: "floor" });

export function measure(value) {
  const extreme = Number.isFinite(value) && value !== 0 && (value < 1e-4 || value >= 1e6);
  if (extreme) return value.toExponential(2);
  return value === 0 ? "0" : significant(value);
}

/** Never rounds some to none or most to all. */
export function percent(share) {
  if (share == null) return "–";
  if (share > 0 && share < 0.001) return `${oneDigit(share * 100)}%`;
  if (share > 0.999 && share < 1) return `${roundedDown(share * 100)}%`;
  return `${decimal(share * 100)}%`;
}

export const about = (exact, text) => (exact || text === "–" ? text : `≈${text}`);
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

/** For plotting: plotly leaves a gap at null. */
export const finite = (value) => (Number.isFinite(value) ? value : null);

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(size || 1) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "KB", "MB", "GB", "TB"][power]}`;
}

/** Text that plotly shows as it is, and not as markup, a template or TeX. */
export const plain = (text) => text.replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);

export const rowHover = ({ row, label }) => (label ? `${plain(label)}<br>Row ${row}` : `Row ${row}`);
