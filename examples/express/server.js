/** @import { AddressInfo } from "node:net" */
import express from "express";
import pg from "pg";
import { rateLimit } from "./rate-limit.js";

// Connects as PGHOST, PGPORT, PGUSER and PGDATABASE say.
const pool = new pg.Pool();
pool.on("error", (error) => console.error("idle connection lost:", error.message));

const app = express();
// Behind a proxy, set Express's "trust proxy", or request.ip is the proxy's address.
app.use(rateLimit(pool, "web", (request) => ({ ip: request.ip, method: request.method })));
app.get("/messages", (_request, response) => response.json([]));
app.post("/messages", (_request, response) => response.sendStatus(201));

const server = app.listen(Number(process.env.PORT ?? 3000), "127.0.0.1", (error) => {
  if (error) throw error;
  const { port } = /** @type {AddressInfo} */ (server.address());
  console.log(`http://127.0.0.1:${port}`);
});
