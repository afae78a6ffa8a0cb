//! Accepting connections through a shortage of descriptors.

use std::io;
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(50);

/// A listener's next connection. Its errors pass, so it tries again, but not in a busy loop.
pub async fn next<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}
