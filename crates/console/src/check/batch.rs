//! Gathers concurrent calls into one `rl_batch`.
//!
//! There is no timer. A batch is whatever is waiting when a connection is free, so a lone call goes at once, and
//! batches grow with the load.

use std::sync::Arc;
use std::time::Instant;

use axum::response::Response;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_postgres::error::SqlState;

use super::answer::Answer;
use crate::database::Database;
use crate::failure::Failure;

const DECIDE: &str = "SELECT rl_batch_text($1::text::jsonb, brief => true)";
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

    /// `call` is an element of what `rl_batch` takes.
    pub async fn decide(&self, call: String) -> Reply {
        let (reply, answer) = oneshot::channel();
        self.0.send(Waiting { call, since: Instant::now(), reply }).map_err(Failure::internal)?;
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
        let database = database.clone();
        tokio::spawn(async move {
            answer(&database, batch).await;
            drop(connection);
        });
    }
}

async fn answer(database: &Database, batch: Vec<Waiting>) {
    let mut batches = vec![batch];
    while let Some(mut batch) = batches.pop().filter(|batch| !batch.is_empty()) {
        match send(database, &batch).await {
            Ok(replies) => {
                batch.into_iter().zip(replies).for_each(|(to, it)| _ = to.reply.send(it));
            }
            // One call has text that the database cannot hold. Nothing was charged, so halve until it is alone.
            Err(failure) if batch.len() > 1 && failure.is(&SqlState::UNTRANSLATABLE_CHARACTER) => {
                batches.extend([batch.split_off(batch.len() / 2), batch]);
            }
            Err(failure) => {
                batch.into_iter().for_each(|to| _ = to.reply.send(Err(failure.clone())))
            }
        }
    }
}

async fn send(database: &Database, batch: &[Waiting]) -> Result<Vec<Reply>, Failure> {
    let calls: Vec<_> = batch.iter().map(|waiting| &waiting.call[..]).collect();
    let row = database.row(DECIDE, &[&format!("[{}]", calls.join(","))]).await?;
    let answers: Vec<Answer> = serde_json::from_str(row.try_get(0)?).map_err(Failure::internal)?;
    Ok(answers.into_iter().map(Answer::respond).collect())
}
