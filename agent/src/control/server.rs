//! Takes connections, and answers each request as far as its peer is entitled.

use std::collections::HashMap;
use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use agent_common::maps::SandboxId;
use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tokio::time::Instant;

use super::foreign::Foreign;
use super::run::Runs;
use super::wire::Wire;
use super::{Attachment, Peer, Reply, Request};
use crate::engine::{Engine, Origin, Sandbox, Status};
use crate::events::Tail;

/// Connections that one sandbox may have open.
const SANDBOX_CONNECTIONS: usize = 64;
/// Those that a user may have open, besides one for each sandbox of their quota.
const USER_CONNECTIONS: usize = 256;
/// The least time between two of a sandbox's requests, since each costs the engine some work.
const SANDBOX_GAP: Duration = Duration::from_millis(2);
const EVENTS_A_REPLY: usize = 256;
const WORKERS: usize = 8;

/// What a daemon does and a private engine does not. Each call gives what there is to tell.
pub trait Administrator: Send + Sync {
    fn attach(&self, attachment: Attachment, peer: &Peer) -> Result<Vec<String>>;
    fn detach(&self, name: &str) -> Result<Vec<String>>;
    /// Reads the daemon's own files again.
    fn reload(&self) -> Result<Vec<String>>;
    /// Of the sandboxes that it could not take over, and perhaps of its attachments.
    fn statuses(&self, with_attachments: bool) -> Vec<Status>;
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Caller {
    User(u32),
    Sandbox(SandboxId),
}

/// What one caller's connections have in common. Each holds one reference.
#[derive(Default)]
struct Share {
    large_messages: Arc<tokio::sync::Mutex<()>>,
    next_request: tokio::sync::Mutex<Option<Instant>>,
}

pub struct Server {
    pub(super) engine: Arc<Engine>,
    pub(super) runs: Runs,
    pub(super) desks: super::desk::Desks,
    administrator: Option<Arc<dyn Administrator>>,
    shares: Mutex<HashMap<Caller, Weak<Share>>>,
    workers: Semaphore,
}

/// Listens at `path`, in place of whatever was left there.
pub fn listen(path: &Path, owner: u32, mode: u32) -> Result<UnixListener> {
    let listen = || {
        fs::remove_file(path).ok();
        let listener = UnixListener::bind(path)?;
        chown(path, Some(owner), None)?;
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).map(|()| listener)
    };
    listen().with_context(|| format!("cannot listen on {}", path.display()))
}

impl Server {
    pub fn new(engine: Arc<Engine>, administrator: Option<Arc<dyn Administrator>>) -> Arc<Self> {
        let (runs, desks) = Default::default();
        let server = Arc::new(Self {
            engine,
            runs,
            desks,
            administrator,
            shares: Mutex::default(),
            workers: Semaphore::new(WORKERS),
        });
        server.start_desks();
        server
    }

    pub(super) fn is_daemon(&self) -> bool {
        self.administrator.is_some()
    }

    /// Serves a socket for ever. Whoever comes to a sandbox's own socket speaks for that sandbox.
    pub async fn accept(self: Arc<Self>, listener: UnixListener, of_sandbox: Option<SandboxId>) {
        let listener = Foreign::from(listener);
        loop {
            let stream = Foreign::from(crate::accept::next(|| listener.accept()).await.0);
            let peer = match of_sandbox.map(|id| self.engine.sandbox(id)) {
                None => Peer::find(&stream, &self.engine),
                Some(None) => continue,
                Some(sandbox) => Peer::placed(&stream, sandbox),
            };
            match peer.and_then(|peer| Ok((self.share(&peer)?, peer))) {
                Ok((share, peer)) => self.spawn_session(stream, peer, share),
                Err(error) => {
                    drop(Wire::new(stream, true, Arc::default()).answer(Err(error)).await)
                }
            }
        }
    }

    /// Gives a sandbox its socket, for as long as it lasts.
    pub fn open_agent_socket(self: &Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        let listener = listen(&sandbox.footprint.agent_socket(), sandbox.owner, 0o600)?;
        sandbox.let_reach(listener.as_fd())?;
        self.open_desk(sandbox);
        sandbox.spawn(self.clone().accept(listener, Some(sandbox.id())));
        Ok(())
    }

    fn share(&self, peer: &Peer) -> Result<Arc<Share>> {
        let (caller, most) = match &peer.inside {
            Some(sandbox) => (Caller::Sandbox(sandbox.id()), SANDBOX_CONNECTIONS),
            None => {
                let sandboxes = self.engine.quotas(peer.uid).sandboxes;
                (Caller::User(peer.uid), sandboxes.saturating_add(USER_CONNECTIONS))
            }
        };
        let mut shares = self.shares.lock();
        match shares.get(&caller).and_then(Weak::upgrade) {
            Some(share) if Arc::strong_count(&share) > most => {
                bail!("you have {most} connections to the engine, which is the limit")
            }
            Some(share) => Ok(share),
            None => {
                let share = Arc::default();
                shares.retain(|_, share| share.strong_count() != 0);
                shares.insert(caller, Arc::downgrade(&share));
                Ok(share)
            }
        }
    }

    fn spawn_session(self: &Arc<Self>, stream: Foreign<UnixStream>, peer: Peer, share: Arc<Share>) {
        let server = self.clone();
        tokio::spawn(async move { server.session(stream, peer, &share).await.ok() });
    }

    /// Serves the connection that a private engine was started with.
    pub(super) async fn serve_starter(self: &Arc<Self>, stream: UnixStream) -> Result<()> {
        let peer = Peer::placed(&stream, None)?;
        self.session(stream.into(), peer, &Share::default()).await
    }

    async fn session(
        self: &Arc<Self>,
        stream: Foreign<UnixStream>,
        mut peer: Peer,
        share: &Share,
    ) -> Result<()> {
        let mut wire = Wire::new(stream, peer.inside.is_some(), share.large_messages.clone());
        let mut tail = None;
        loop {
            let request = match wire.receive().await {
                Ok(Some(request)) => request,
                Ok(None) => return Ok(()),
                Err(error) => return wire.answer(Err(error)).await,
            };
            if let Err(error) = peer.place_again(&self.engine) {
                return wire.answer(Err(error)).await;
            }
            if peer.inside.is_some() {
                let mut next = share.next_request.lock().await;
                if let Some(time) = next.filter(|time| *time > Instant::now()) {
                    tokio::time::sleep_until(time).await;
                }
                *next = Some(Instant::now() + SANDBOX_GAP);
            }
            let outcome = match request {
                Request::Prepare => {
                    if peer.inside.is_none() {
                        self.work(Engine::prepare_launch).await;
                    }
                    continue;
                }
                Request::Start(start) => return self.serve_run(wire, &peer, *start).await,
                Request::Resume { id } => return self.resume_run(wire, &peer, SandboxId(id)).await,
                Request::Watch { only } => return self.serve_watch(wire, &peer, only).await,
                Request::Plea(plea) => self.hear(plea, &peer, wire.descriptor.take()).await,
                Request::Employ { id, program } => {
                    self.employ(id, program, &peer, wire.descriptor.take())
                }
                // A greeting, which must not queue behind work.
                Request::Sync if peer.inside.is_none() => Ok(Reply::Done(Vec::new())),
                Request::Reload => self.reload_for(&peer).await.map(Reply::Done),
                request => self.work(|| self.answer(request, &peer, &mut tail)).await,
            };
            wire.answer(outcome).await?;
        }
    }

    /// Does work that blocks, in its turn, so that threads are always left for the resolvers.
    pub(super) async fn work<T>(&self, work: impl FnOnce() -> T) -> T {
        let _turn = self.workers.acquire().await;
        block_in_place(work)
    }

    fn answer(&self, request: Request, peer: &Peer, tail: &mut Option<Tail>) -> Result<Reply> {
        match request {
            Request::Sync => {
                peer.inside.iter().for_each(|sandbox| self.engine.sync(sandbox));
                Ok(Reply::Done(Vec::new()))
            }
            Request::OwnEvents => {
                let Some(sandbox) = &peer.inside else { return Ok(Reply::OwnEvents(None)) };
                let tail = match tail {
                    Some(tail) => tail,
                    None => {
                        self.engine.sync(sandbox);
                        tail.insert(Tail::open(&sandbox.footprint.events())?)
                    }
                };
                let events = std::iter::from_fn(|| tail.read().transpose()).take(EVENTS_A_REPLY);
                Ok(Reply::OwnEvents(Some((
                    sandbox.name.clone(),
                    events.collect::<Result<_, _>>()?,
                ))))
            }
            Request::Order(order) => self.obey(order, peer),
            Request::Status => {
                peer.check_outside()?;
                Ok(Reply::Status(self.statuses(peer.uid)))
            }
            Request::Attach(attachment) => {
                self.administrator(peer)?.attach(attachment, peer).map(Reply::Done)
            }
            Request::Detach { name } => {
                peer.check_outside()?;
                self.administrator(peer)?.detach(&name).map(Reply::Done)
            }
            _ => bail!("this connection has no sandbox"),
        }
    }

    /// Of each sandbox that the user manages.
    pub fn statuses(&self, uid: u32) -> Vec<Status> {
        let sandboxes = self.engine.sandboxes();
        self.engine.sync_all(&sandboxes);
        let runs = sandboxes.iter().filter(|sandbox| matches!(sandbox.origin, Origin::Run { .. }));
        let others =
            self.administrator.iter().flat_map(|administrator| administrator.statuses(uid == 0));
        let statuses = runs.map(|sandbox| sandbox.status()).chain(others);
        statuses.filter(|status| uid == 0 || status.owner == uid).collect()
    }

    fn administrator(&self, peer: &Peer) -> Result<&dyn Administrator> {
        match &self.administrator {
            _ if peer.uid != 0 => bail!("only root can attach and detach. Put sudo in front"),
            Some(administrator) => Ok(&**administrator),
            None => bail!("this takes the daemon. Start it with `systemctl start egresswall`"),
        }
    }

    async fn reload_for(&self, peer: &Peer) -> Result<Vec<String>> {
        peer.check_outside()?;
        self.reload(peer.uid).await
    }

    /// Reads again every policy that the user manages. One that fails holds up no other.
    pub async fn reload(&self, uid: u32) -> Result<Vec<String>> {
        let administrator = self.administrator.as_ref().filter(|_| uid == 0);
        let own = administrator.map(|administrator| block_in_place(|| administrator.reload()));
        gather(own.into_iter().chain(self.runs.reload(uid).await))
    }
}

/// What several steps have to tell. If any has failed, that is an error which tells it all.
pub fn gather(outcomes: impl IntoIterator<Item = Result<Vec<String>>>) -> Result<Vec<String>> {
    let (mut notes, mut failures) = (Vec::new(), Vec::new());
    for outcome in outcomes {
        match outcome {
            Ok(more) => notes.extend(more),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    if failures.is_empty() {
        Ok(notes)
    } else {
        Err(anyhow!([notes, failures].concat().join("\n")))
    }
}
