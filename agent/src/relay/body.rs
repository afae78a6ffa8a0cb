//! Bodies on their way through. Neither kind is ever held whole.

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::EXPECT;
use hyper::{Request, StatusCode, Version};
use tokio::sync::Notify;
use tokio::time::{Sleep, sleep, timeout};

use super::origin::Origins;
use super::pool::One;
use super::request::{clean_trailers, lists};
use super::route::Claim;

/// Not every server answers `Expect`.
const CONTINUE_TIME: Duration = Duration::from_secs(1);

/// A request's body. The default is empty.
#[derive(Default)]
pub(super) struct Upload {
    body: Option<(Incoming, Arc<Claim>)>,
    /// hyper says `100 Continue` when a body is first read. Reading waits for the origin to say
    /// it, so that the origin can still turn an upload down before it starts.
    hold: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    /// How long the client may pause. A stream of no declared length may be quiet for good.
    patience: Option<Duration>,
    pause: Option<Pin<Box<Sleep>>>,
}

impl Upload {
    pub fn wrap(
        request: Request<Incoming>,
        claim: Arc<Claim>,
        patience: Duration,
    ) -> Request<Self> {
        let mut request = request.map(|body| Self {
            patience: body.size_hint().exact().map(|_| patience),
            body: (!body.is_end_stream()).then_some((body, claim)),
            ..Self::default()
        });
        if request.version() == Version::HTTP_11
            && lists(request.headers(), &EXPECT, "100-continue")
        {
            let invited = Arc::new(Notify::new());
            let invite = invited.clone();
            hyper::ext::on_informational(&mut request, move |response| {
                if response.status() == StatusCode::CONTINUE {
                    invite.notify_one();
                }
            });
            request.body_mut().hold = Some(Box::pin(async move {
                let _ = timeout(CONTINUE_TIME, invited.notified()).await;
            }));
        }
        request
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Box<dyn Error + Send + Sync>;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let this = self.get_mut();
        let Some((body, claim)) = &mut this.body else { return Poll::Ready(None) };
        if let Some(hold) = &mut this.hold {
            ready!(hold.as_mut().poll(context));
            this.hold = None;
        }
        if let Poll::Ready(mut frame) = Pin::new(body).poll_frame(context) {
            if let Some(Ok(frame)) = &mut frame
                && let Some(trailers) = frame.trailers_mut()
            {
                clean_trailers(trailers);
            }
            this.pause = None;
            return Poll::Ready(frame.map(|frame| frame.map_err(Into::into)));
        }
        let Some(patience) = this.patience else { return Poll::Pending };
        ready!(this.pause.get_or_insert_with(|| Box::pin(sleep(patience))).as_mut().poll(context));
        claim.stalled.store(true, Ordering::Relaxed);
        Poll::Ready(Some(Err(io::Error::from(io::ErrorKind::TimedOut).into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

/// A response's body. It holds its HTTP/1 connection, which is reused only if all was read.
pub(super) struct Download {
    body: Incoming,
    ended: bool,
    #[expect(
        clippy::redundant_allocation,
        reason = "it counts once, however many pieces share it"
    )]
    claim: Arc<Arc<Claim>>,
    /// HTTP/2 takes the last piece long before a slow client does.
    is_queued: bool,
    lease: Option<One>,
    origins: Arc<Origins>,
}

impl Download {
    pub fn new(
        body: Incoming,
        claim: Arc<Claim>,
        client: Version,
        lease: Option<One>,
        origins: Arc<Origins>,
    ) -> Self {
        let is_queued = client == Version::HTTP_2;
        Self { body, ended: false, claim: claim.into(), is_queued, lease, origins }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.ended =
            frame.as_ref().is_none_or(|frame| frame.as_ref().is_ok_and(Frame::is_trailers));
        let hold = |data| if self.is_queued { holding(data, self.claim.clone()) } else { data };
        Poll::Ready(frame.map(|frame| frame.map(|frame| frame.map_data(hold))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take().filter(|_| self.ended || self.body.is_end_stream()) {
            // The only other holder of the claim is an upload that is still being read.
            self.origins.give_back(lease, Arc::strong_count(&*self.claim) > 1);
        }
    }
}

/// Bytes that keep a request in flight until they have been sent.
pub(super) fn holding(bytes: Bytes, place: impl Send + 'static) -> Bytes {
    struct Held<T>(Bytes, T);

    impl<T> AsRef<[u8]> for Held<T> {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(Held(bytes, place))
}
