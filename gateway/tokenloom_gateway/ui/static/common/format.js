const grouped = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const abridged = new Intl.NumberFormat("en", { notation: "compact" });

export const whole = (number) => grouped.format(number);
export const compact = (number) => abridged.format(number);
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const joined = (...facts) => facts.filter(Boolean).join(" · ");
