//! The sending end: it takes connections until a receiver has finished.

mod callers;
mod port;
mod roots;
mod scan;
mod session;
mod snapshot;
mod source;
mod ticket_pipe;

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::callers::Callers;
use self::scan::Inventory;
use self::session::Session;
pub use self::ticket_pipe::TicketPipe;
use crate::error::{Break, Context, fail};
use crate::listing::Kind;
use crate::ticket::MAX_ADDRESSES;
use crate::wire::handshake::Credentials;
use crate::{Address, Error, Notify, Ticket, Verdict, lock, random};

/// A caller has this long to show the ticket.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

#[derive(Clone, Debug, Default)]
pub struct SendOptions {
    /// By default every address, and any port.
    pub listen: Option<Address>,
    /// For the ticket, instead of this machine's addresses.
    pub advertise: Vec<Address>,
    /// Leaves the payload unencrypted. Names and hashes never are.
    pub plain: bool,
}

pub struct Sender {
    inventory: Inventory,
    plain: bool,
    listener: TcpListener,
    ticket: Ticket,
}

impl Sender {
    /// Opens the port and lists the files. They are offered as they are now.
    pub fn new(paths: &[PathBuf], options: &SendOptions, notify: Notify<'_>) -> Result<Self, Error> {
        if options.advertise.len() > MAX_ADDRESSES {
            fail!("a ticket holds at most {MAX_ADDRESSES} addresses");
        }
        let listener = port::listen(options.listen.as_ref())?;
        let bound = listener.local_addr().context("cannot listen")?;
        let addresses = match &options.advertise[..] {
            [] => port::addresses(bound),
            given => given.iter().map(|address| address.or_port(bound.port())).collect(),
        };
        let inventory = scan::scan(paths, notify)?;
        Ok(Self { inventory, plain: options.plain, listener, ticket: Ticket { secret: random(), addresses } })
    }

    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    pub fn local_addr(&self) -> std::net::SocketAddr {
        self.listener.local_addr().expect("it was known when the ticket was made")
    }

    /// How many files are on offer, and how many bytes of data they hold.
    pub fn totals(&self) -> (u64, u64) {
        self.inventory.listing.totals()
    }

    /// Serves any number of receivers, until one has finished and no other is at work.
    /// Returns the best of their verdicts. With a `ticket_pipe`, fails once no receiver can come.
    pub fn serve(self, mut ticket_pipe: Option<TicketPipe>, notify: Notify<'_>) -> Result<Verdict, Error> {
        let (bell, mut ear) = self.prepare().context("cannot wait for a receiver")?;
        let (credentials, callers) = (Credentials::sender(&self.ticket.secret), Mutex::new(Callers::default()));
        let attend = |socket: Arc<TcpStream>| {
            if let Err(Break::Fatal(error)) = self.attend(&socket, &credentials, &callers, notify) {
                notify(&format!("closed a connection: {error}"));
            }
            lock(&callers).leave(&socket);
            let _ = (&bell).write(&[0]);
        };
        thread::scope(|scope| {
            loop {
                let timeout = {
                    let mut callers = lock(&callers);
                    if let Some(verdict) = callers.conclude() {
                        return Ok(self.correct(verdict));
                    }
                    let (has_receiver, has_had_receiver) = (callers.has_receiver(), callers.has_had_receiver());
                    if ticket_pipe.as_mut().is_some_and(|pipe| pipe.is_hopeless(has_receiver, has_had_receiver)) {
                        callers.dismiss_all();
                        fail!(
                            "the program that was given the ticket has ended, and no receiver has finished; \
                             --keep-waiting waits for another"
                        );
                    }
                    (callers.has_verdict() || ticket_pipe.is_some()).then_some(&TICK)
                };
                let mut watched = [PollFd::new(&self.listener, PollFlags::IN), PollFd::new(&ear, PollFlags::IN)];
                let _ = poll(&mut watched, timeout);
                let _ = ear.read(&mut [0; 256]);
                match self.listener.accept() {
                    Ok((socket, peer)) => {
                        let socket = Arc::new(socket);
                        lock(&callers).arrive(Arc::clone(&socket), peer.ip());
                        let for_thread = Arc::clone(&socket);
                        if thread::Builder::new().spawn_scoped(scope, || attend(for_thread)).is_err() {
                            lock(&callers).leave(&socket);
                        }
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    // Mostly a lack of descriptors, which strangers should not hold then.
                    Err(_) => {
                        lock(&callers).make_room(false, 2);
                        thread::sleep(Duration::from_millis(20));
                    }
                }
            }
        })
    }

    /// What could not be read has not arrived, whatever a receiver says.
    fn correct(&self, verdict: Verdict) -> Verdict {
        let kinds = self.inventory.listing.entries().map(|(_, entry)| entry.kind);
        let left_out = kinds.filter(|kind| matches!(kind, Kind::Unreadable { .. })).count();
        Verdict { failed: verdict.failed.max(left_out as u64), ..verdict }
    }

    /// Returns the two ends of a bell, with which a connection that ends wakes the main thread.
    fn prepare(&self) -> io::Result<(UnixStream, UnixStream)> {
        let (bell, ear) = UnixStream::pair()?;
        self.listener.set_nonblocking(true).and(bell.set_nonblocking(true)).and(ear.set_nonblocking(true))?;
        Ok((bell, ear))
    }

    fn attend(
        &self,
        socket: &Arc<TcpStream>,
        credentials: &Credentials,
        callers: &Mutex<Callers>,
        notify: Notify<'_>,
    ) -> Result<(), Break> {
        // On macOS it takes after the listener.
        socket.set_nonblocking(false)?;
        let channel = credentials.secure(Arc::clone(socket), Instant::now() + HANDSHAKE_TIME)?;
        let peer = channel.peer_ip()?;
        let (mut session, hello) = Session::begin(self, channel)?;
        if lock(callers).recognise(socket, hello.receiver) {
            notify(&format!("a receiver has connected from {peer}"));
        }
        let verdict = session.serve(|| lock(callers).hear(socket))?;
        lock(callers).finish(hello.receiver, verdict);
        Ok(())
    }
}
