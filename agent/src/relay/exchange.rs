//! Judges one request, and takes it to the origin.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, iter};

use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{ALT_SVC, CONNECTION, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::body::{Download, Upload, holding};
use super::leg::{Leg, Tunnel};
use super::origin::{Failure, Origins};
use super::route::{Claim, LINGER};
use super::{Attempt, Speech, Trouble, Verdict, request};
use crate::policy::Name;

/// How many allowed names a plain connection remembers.
const MAX_HOSTS: usize = 8;

type Reply = Response<Either<Download, Full<Bytes>>>;

/// What the client takes the relay for.
pub(super) enum Face {
    Plain,
    Decrypted(Name),
    Proxy,
}

/// Both sides have agreed to leave HTTP.
pub(super) struct Upgrade {
    /// The client's and the origin's.
    pub sides: (OnUpgrade, OnUpgrade),
    /// Where it leads, if it is a proxy's tunnel, whose content has yet to be judged.
    pub tunnel: Option<Tunnel>,
    pub claim: Arc<Claim>,
}

/// One client's HTTP connection.
pub(super) struct Conversation {
    face: Face,
    origins: Arc<Origins>,
    hosts: Mutex<Vec<Box<[u8]>>>,
    upgrade: Mutex<Option<Upgrade>>,
    requests: AtomicUsize,
}

impl Conversation {
    pub fn new(leg: Leg, face: Face) -> Self {
        let name = if let Face::Decrypted(name) = &face { Some(name.clone()) } else { None };
        let origins = Origins::new(leg, name).into();
        Self {
            face,
            origins,
            hosts: Mutex::default(),
            upgrade: Mutex::default(),
            requests: 0.into(),
        }
    }

    /// How many requests have come so far.
    pub fn requests(&self) -> usize {
        self.requests.load(Ordering::Relaxed)
    }

    pub fn take_upgrade(&self) -> Option<Upgrade> {
        self.upgrade.lock().take()
    }

    /// What is known of a request before it has been read.
    pub fn bare_attempt(&self) -> Attempt {
        match &self.face {
            Face::Decrypted(name) => Attempt {
                earned: true,
                ..self.origins.leg.attempt(Speech::Https, name.as_str().as_bytes())
            },
            Face::Plain | Face::Proxy => self.origins.leg.attempt(Speech::Http, &[]),
        }
    }

    /// An error ends the client's connection or stream with no response.
    pub async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> Result<Reply, Box<dyn Error + Send + Sync>> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        let route = &self.origins.leg.route;
        let (relay, version) = (&route.relay, request.version());
        let (attempt, verdict) = self.judge(&request);
        let place = relay.places.requests.clone().try_acquire_owned().ok();
        match verdict {
            Verdict::Refused(text) => {
                return Ok(turn_down(request, StatusCode::FORBIDDEN, text, place));
            }
            Verdict::Allowed | Verdict::Unchecked | Verdict::Decrypt => {
                request::disarm(&mut request)
            }
            Verdict::Excused => {}
        }
        let Some(place) = place else {
            let text = relay.gate.report(
                &route.flow,
                &attempt,
                Trouble::TooMany(relay.limits.requests, "requests"),
            );
            return Ok(turn_down(request, StatusCode::SERVICE_UNAVAILABLE, text, None));
        };
        let claim = route.claim(attempt, &verdict, Some(place));
        let (connect, websocket) =
            (request.method() == Method::CONNECT, request::is_websocket(request.headers()));
        let tunnel =
            claim.attempt.behind.clone().filter(|_| claim.attempt.speech == Speech::Tunnel);
        let tunnel = tunnel.map(|target| Tunnel { target, request: request::copy(&request) });
        let client_side = request.extensions_mut().remove::<OnUpgrade>();

        let request = Upload::wrap(request, claim.clone(), relay.limits.patience);
        let (mut response, lease) = match self.origins.send(request).await {
            Ok(sent) => sent,
            Err(failure) => return self.explain(version, &claim, failure),
        };
        if response.status() == StatusCode::SWITCHING_PROTOCOLS
            || (connect && response.status().is_success())
        {
            let agreed = verdict == Verdict::Excused
                || tunnel.is_some()
                || (websocket && request::is_websocket(response.headers()));
            let Some(client_side) = client_side.filter(|_| agreed) else {
                let error = io::Error::other("only an upgrade to WebSocket is relayed");
                return Ok(self.bad_gateway(version, "switched protocols", &error));
            };
            let sides = (client_side, hyper::upgrade::on(&mut response));
            // It is no longer a request in flight, and gives up that place.
            let claim = route.claim(claim.attempt.clone(), &verdict, None);
            *self.upgrade.lock() = Some(Upgrade { sides, tunnel, claim });
            if let Some(lease) = lease {
                lease.release();
            }
            return Ok(response.map(|_| Either::Right(Full::default())));
        }
        // Such a server closes after each response, and its clients may wait for that.
        let is_old =
            response.version() == Version::HTTP_10 && !response.headers().contains_key(CONNECTION);
        if is_old || (version != Version::HTTP_2 && *relay.is_retired.borrow()) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        if matches!(self.face, Face::Decrypted(_)) {
            // It offers HTTP/3, which would only be refused.
            response.headers_mut().remove(ALT_SVC);
        }
        Ok(response.map(|body| {
            Either::Left(Download::new(body, claim, version, lease, self.origins.clone()))
        }))
    }

    fn judge(&self, request: &Request<Incoming>) -> (Attempt, Verdict) {
        let leg = &self.origins.leg;
        let (gate, flow) = (&leg.route.relay.gate, &leg.route.flow);
        let (host, mut attempt) = (request::host(request), self.bare_attempt());
        attempt.request = Some(request::head(request));
        let objection = match &self.face {
            Face::Plain => {
                attempt.earned = self.hosts.lock().iter().any(|known| **known == *host);
                attempt.host = host.into();
                request::objection(request, false, leg.port())
            }
            Face::Decrypted(_) => request::objection(request, true, leg.port()).or_else(|| {
                let is_same = host.trim_suffix(b".").eq_ignore_ascii_case(&attempt.host);
                (!is_same).then_some("its Host header is not the server name of its TLS connection")
            }),
            Face::Proxy => match request::proxy_target(request) {
                Ok((speech, host, port)) => {
                    (attempt.speech, attempt.host, attempt.behind) =
                        (speech, host.into(), Some((host.into(), port)));
                    None
                }
                Err(objection) => Some(objection),
            },
        };
        let verdict = match objection {
            Some(objection) => gate.object(flow, &attempt, objection),
            None => gate.judge(flow, &attempt),
        };
        if verdict == Verdict::Allowed && !attempt.earned {
            let mut hosts = self.hosts.lock();
            hosts.truncate(MAX_HOSTS - 1);
            hosts.insert(0, attempt.host.clone());
        }
        (attempt, verdict)
    }

    fn explain(
        &self,
        version: Version,
        claim: &Claim,
        failure: Failure,
    ) -> Result<Reply, Box<dyn Error + Send + Sync>> {
        let route = &self.origins.leg.route;
        let report = |status, trouble| {
            own_reply(
                version,
                status,
                route.relay.gate.report(&route.flow, &claim.attempt, trouble),
            )
        };
        if claim.stalled.load(Ordering::Relaxed) {
            return Ok(report(
                StatusCode::REQUEST_TIMEOUT,
                Trouble::Stalled(route.relay.limits.patience.as_secs()),
            ));
        }
        match failure {
            Failure::Connect(error) => {
                Ok(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                    Some(rustls::Error::InvalidCertificate(cause)) => {
                        report(StatusCode::BAD_GATEWAY, Trouble::Unverified(&cause.to_string()))
                    }
                    _ => self.bad_gateway(version, "could not be reached", &error),
                })
            }
            Failure::Send { error, reused } => {
                let mut causes = iter::successors(error.source(), |cause| (*cause).source());
                match causes
                    .find_map(|cause| cause.downcast_ref::<h2::Error>())
                    .filter(|cause| cause.is_remote())
                {
                    // The origin never began on it, so the client may safely send it again.
                    Some(cause)
                        if cause.is_go_away() && cause.reason() == Some(h2::Reason::NO_ERROR) =>
                    {
                        Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into())
                    }
                    Some(_) => Err(error.into()),
                    // The origin closed an idle connection just as the request set out. A client
                    // that sees the same knows whether it may try again.
                    None if reused && version != Version::HTTP_2 && !error.is_parse() => {
                        Err(error.into())
                    }
                    None => Ok(self.bad_gateway(version, "gave no valid response", &error)),
                }
            }
        }
    }

    fn bad_gateway(&self, version: Version, what: &str, error: &dyn Error) -> Reply {
        let destination = self.origins.leg.route.flow.destination;
        let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
        let text = format!(
            "egresswall allowed this request, but the server at {destination} {what}: {error}{cause}\n"
        );
        own_reply(version, StatusCode::BAD_GATEWAY, text)
    }
}

/// An HTTP/2 client can leave any number of refusals unread, so one has a text only while it
/// holds a place.
fn turn_down(
    request: Request<Incoming>,
    status: StatusCode,
    text: String,
    place: Option<OwnedSemaphorePermit>,
) -> Reply {
    let (version, mut body) = (request.version(), request.into_body());
    if version != Version::HTTP_2 {
        return own_reply(version, status, text);
    }
    let Some(place) = place.map(Arc::new) else { return own_reply(version, status, Bytes::new()) };
    // Dropping an upload resets its stream, and some clients then discard the response.
    if !body.is_end_stream() {
        let place = place.clone();
        tokio::spawn(timeout(LINGER, async move {
            while let Some(Ok(_)) = body.frame().await {}
            drop(place);
        }));
    }
    own_reply(version, status, holding(text.into(), place))
}

/// A response of the relay's own. Its text quotes the request, so it must never be taken for a page.
fn own_reply(version: Version, status: StatusCode, text: impl Into<Bytes>) -> Reply {
    let mut response = Response::new(Either::Right(Full::new(text.into())));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if version != Version::HTTP_2 {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
