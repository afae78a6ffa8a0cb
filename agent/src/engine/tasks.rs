//! Tasks that end together.

use parking_lot::Mutex;
use tokio::task::JoinSet;

/// None once they have been stopped.
pub(super) struct Tasks(Mutex<Option<JoinSet<()>>>);

impl From<JoinSet<()>> for Tasks {
    fn from(tasks: JoinSet<()>) -> Self {
        Self(Some(tasks).into())
    }
}

impl Tasks {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.with_live(|tasks| tasks.spawn(task));
    }

    pub fn is_busy(&self) -> bool {
        self.with_live(|tasks| !tasks.is_empty()).unwrap_or(false)
    }

    pub async fn stop(&self) {
        let tasks = self.0.lock().take();
        if let Some(mut tasks) = tasks {
            tasks.shutdown().await;
        }
    }

    fn with_live<T>(&self, work: impl FnOnce(&mut JoinSet<()>) -> T) -> Option<T> {
        self.0.lock().as_mut().map(|tasks| {
            while tasks.try_join_next().is_some() {}
            work(tasks)
        })
    }
}
