/** JSON in ASCII, which the encoding of every database can hold. */
export function toJson(value: object): string {
  return stringify(value).replace(/[\u0080-\uffff]/g, escape);
}

function stringify(value: object): string {
  try {
    return JSON.stringify(value);
  } catch {
    // A replacer is slow, so only a value with a bigint in it pays for one.
    return JSON.stringify(value, (_, member: unknown) => {
      if (typeof member !== "bigint") return member;
      return Number.isSafeInteger(Number(member)) ? Number(member) : String(member);
    });
  }
}

function escape(codeUnit: string): string {
  return `\\u${codeUnit.charCodeAt(0).toString(16).padStart(4, "0")}`;
}
