/** The headers of several limits on one response. */

const LISTS = ["RateLimit", "RateLimit-Policy"];
const REMAINING = "X-RateLimit-Remaining";
/** These can speak of one limit only. */
const SINGLE = ["X-RateLimit-Limit", REMAINING, "X-RateLimit-Reset"];

/** Looks up one header. */
type Source = (name: string) => unknown;

/** What to set for two limits, in the order in which they decided. Undefined means to remove. */
export function mergeHeaders(earlier: Source, later: Source): [string, string | undefined][] {
  const remaining = (source: Source) => Number(source(REMAINING) ?? Infinity);
  const tighter = later(REMAINING) == null || remaining(earlier) < remaining(later) ? earlier : later;
  const text = (value: unknown) => (value == null || value === "" ? undefined : String(value));
  const merged: [string, string | undefined][] = [
    ["Retry-After", text(later("Retry-After") ?? earlier("Retry-After"))],
  ];
  for (const name of LISTS)
    merged.push([name, text([earlier(name), later(name)].filter(Boolean).join(", "))]);
  for (const name of SINGLE) merged.push([name, text(tighter(name))]);
  return merged;
}
