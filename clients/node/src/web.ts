/** What Hono and plain fetch handlers have in common: a response that is returned. */

import type { Headers } from "./decision.js";
import { mergeHeaders } from "./headers.js";

/** A copy, since a response's headers may be immutable. Those of a later limit are merged. */
export function withHeaders(response: Response, headers: Headers): Response {
  if (Object.keys(headers).length === 0) return response;
  const copy = new Response(response.body, response);
  const later = (name: string) => response.headers.get(name);
  for (const [name, value] of mergeHeaders((name) => headers[name], later)) {
    if (value === undefined) copy.headers.delete(name);
    else copy.headers.set(name, value);
  }
  return copy;
}
