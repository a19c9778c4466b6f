/** A misspelt option would otherwise leave a limit silently other than it was meant. */
export function checkOptions<T extends object>(options: T, known: readonly (keyof T & string)[]): void {
  if (typeof options !== "object" || options === null) {
    throw new TypeError(`options must be an object (known: ${known.join(", ")})`);
  }
  for (const name in options) {
    if (!known.includes(name)) throw new TypeError(`unknown option "${name}" (known: ${known.join(", ")})`);
  }
}
