/** Stands between a limiter and the database, and fails as networks and poolers do. */

import { once } from "node:events";
import net from "node:net";
import type { TestContext } from "node:test";

/** What Supavisor sends when it cannot serve a statement. */
function fatalError(): Buffer {
  const fields = Buffer.from("SFATAL\0VFATAL\0CXX000\0Mno connection is free\0\0");
  const head = Buffer.from("E    ");
  head.writeInt32BE(fields.length + 4, 1);
  return Buffer.concat([head, fields]);
}

export class Relay {
  /** What happens to new connections. */
  mode: "relaying" | "silent" | "refusing" = "relaying";
  accepted = 0;
  private readonly clients = new Set<net.Socket>();
  private readonly upstreams = new Map<net.Socket, net.Socket>();
  private readonly server = net.createServer((client) => this.accept(client));

  private constructor(private readonly target: URL) {}

  static async start(t: TestContext, url: string): Promise<Relay> {
    const relay = new Relay(new URL(url));
    await once(relay.server.listen(0, "127.0.0.1"), "listening");
    t.after(() => {
      relay.server.close();
      for (const client of relay.clients) client.destroy();
    });
    return relay;
  }

  get host(): string {
    return `127.0.0.1:${(this.server.address() as net.AddressInfo).port}`;
  }

  get url(): string {
    return this.target.href.replace(this.target.host, this.host);
  }

  /** Tells no client. What one sends next is lost, or is answered with a reset or an error. */
  dropConnections(answer: "nothing" | "reset" | "fatal"): void {
    for (const [client, upstream] of this.upstreams) {
      client.unpipe(upstream).resume();
      upstream.unpipe(client).destroy();
      if (answer === "reset") client.once("data", () => client.resetAndDestroy());
      if (answer === "fatal") client.once("data", () => client.end(fatalError()));
    }
    this.upstreams.clear();
  }

  private accept(client: net.Socket): void {
    this.accepted += 1;
    this.clients.add(client.on("error", () => {}));
    if (this.mode === "refusing") return void client.resetAndDestroy();
    if (this.mode === "silent") return void client.resume();
    const upstream = net.connect(Number(this.target.port), this.target.hostname).on("error", () => {});
    this.upstreams.set(client, upstream);
    client
      .on("close", () => upstream.destroy())
      .pipe(upstream)
      .pipe(client);
  }
}
