//! Gathers concurrent calls into one `rl_batch`.
//!
//! There is no timer. A batch is whatever is waiting when a connection is free, so a lone call goes at once, and
//! batches grow with the load.

use std::sync::Arc;
use std::time::Instant;

use axum::response::Response;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::answer::Answer;
use crate::database::Database;
use crate::failure::Failure;

/// Each call is a string, which the database reads by itself, so that a bad one fails no other.
const DECIDE: &str = "SELECT rl_batch_text(to_jsonb($1::text[]), brief => true)";
/// Beyond this a batch saves nothing more, and its first call only waits longer for its last.
const LARGEST_BATCH: usize = 256;

type Reply = Result<Response, Failure>;

struct Waiting {
    call: String,
    since: Instant,
    reply: oneshot::Sender<Reply>,
}

/// The queue needs no bound of its own: each entry is a request that the server has accepted.
#[derive(Clone)]
pub struct Batcher(mpsc::UnboundedSender<Waiting>);

impl Batcher {
    pub fn start(database: Database) -> Self {
        let (sender, queue) = mpsc::unbounded_channel();
        tokio::spawn(dispatch(database, queue));
        Self(sender)
    }

    /// `call` is the JSON text of an element of what `rl_batch` takes.
    pub async fn decide(&self, call: String) -> Reply {
        let (reply, answer) = oneshot::channel();
        let waiting = Waiting { call: to_ascii(call), since: Instant::now(), reply };
        self.0.send(waiting).map_err(Failure::internal)?;
        answer.await.map_err(Failure::internal)?
    }
}

async fn dispatch(database: Database, mut queue: mpsc::UnboundedReceiver<Waiting>) {
    let connections = Arc::new(Semaphore::new(database.max_size()));
    while let Ok(connection) = connections.clone().acquire_owned().await
        && let Some(first) = queue.recv().await
    {
        // Lets the requests that have already arrived join the queue.
        tokio::task::yield_now().await;
        let rest = std::iter::from_fn(|| queue.try_recv().ok());
        let mut batch = Vec::new();
        for waiting in [first].into_iter().chain(rest).take(LARGEST_BATCH) {
            if waiting.since.elapsed() > database.patience() {
                _ = waiting.reply.send(Err(Failure::busy()));
            } else if !waiting.reply.is_closed() {
                batch.push(waiting);
            }
        }
        if batch.is_empty() {
            continue;
        }
        let database = database.clone();
        tokio::spawn(async move {
            answer(&database, batch).await;
            drop(connection);
        });
    }
}

async fn answer(database: &Database, batch: Vec<Waiting>) {
    let replies = send(database, &batch).await;
    let replies =
        replies.unwrap_or_else(|failure| batch.iter().map(|_| Err(failure.clone())).collect());
    for (waiting, reply) in batch.into_iter().zip(replies) {
        _ = waiting.reply.send(reply);
    }
}

async fn send(database: &Database, batch: &[Waiting]) -> Result<Vec<Reply>, Failure> {
    let calls: Vec<_> = batch.iter().map(|waiting| &waiting.call[..]).collect();
    let row = database.row(DECIDE, &[&calls]).await?;
    let answers: Vec<Answer> = serde_json::from_str(row.try_get(0)?).map_err(Failure::internal)?;
    Ok(answers.into_iter().map(Answer::respond).collect())
}

/// The same JSON in ASCII. A character that the database's encoding lacks would otherwise fail the whole statement.
fn to_ascii(json: String) -> String {
    if json.is_ascii() {
        return json;
    }
    let mut ascii = String::new();
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => ascii.push(byte.into()),
            _ => ascii += &format!("\\u{unit:04x}"),
        }
    }
    ascii
}
