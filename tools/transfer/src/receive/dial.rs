//! Reaching the sender: any of its addresses at first, and later the one that answered.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Break, Context, fail};
use crate::wire::channel::Channel;
use crate::wire::handshake::Credentials;
use crate::wire::message::{Hello, VERSION, Welcome};
use crate::{Address, Error, Patience, Ticket, random};

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(50);
/// A tunnel that is just being set up refuses for a moment.
const REFUSAL_GRACE: Duration = Duration::from_millis(1500);

pub struct Contact {
    pub address: SocketAddr,
    pub channel: Channel,
    pub welcome: Welcome,
}

#[derive(Clone)]
pub struct Dialler {
    credentials: Credentials,
    receiver: [u8; 8],
}

impl Dialler {
    pub fn new(ticket: &Ticket) -> Self {
        Self { credentials: Credentials::receiver(&ticket.secret), receiver: random() }
    }

    pub fn dial(&self, address: SocketAddr, timeout: Duration) -> Result<Contact, Break> {
        let deadline = Instant::now() + timeout;
        let socket = TcpStream::connect_timeout(&address, timeout)?;
        let mut channel = self.credentials.secure(socket.into(), deadline)?;
        channel.set_timeout(timeout)?;
        let welcome: Welcome = channel.receive()?;
        if welcome.version != VERSION {
            fail!("the sender speaks version {} and this nicless {VERSION}", welcome.version);
        }
        channel.send(&Hello { receiver: self.receiver })?;
        Ok(Contact { address, channel, welcome })
    }

    /// Tries all addresses at once. The threads are not waited for, since a resolver may hang.
    pub fn find(&self, addresses: &[Address], patience: Patience) -> Result<Contact, Error> {
        let (deadline, is_wanted) = (Instant::now() + patience.refusal, Arc::new(()));
        let (report, reports) = mpsc::channel();
        for (rank, address) in addresses.iter().cloned().enumerate() {
            let (dialler, report, is_wanted) = (self.clone(), report.clone(), Arc::downgrade(&is_wanted));
            let search = move || {
                thread::sleep(STAGGER * rank as u32);
                dialler.insist(&address, patience.stall, &is_wanted, |outcome| _ = report.send((rank, outcome)));
            };
            thread::Builder::new().spawn(search).context("cannot start a thread")?;
        }
        drop(report);

        let mut reasons = vec!["no answer".to_owned(); addresses.len()];
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            match reports.recv_timeout(left) {
                Ok((_, Ok(contact))) => return Ok(contact),
                Ok((rank, Err(broken))) => reasons[rank] = broken.to_string(),
                Err(_) => break,
            }
        }
        let tried: String =
            addresses.iter().zip(reasons).map(|(address, why)| format!("\n  {address}: {why}")).collect();
        fail!(
            "cannot reach the sender. Tried:{tried}\nCheck that `nicless send` still runs and printed this ticket. \
             Behind NAT or a tunnel, give `send --advertise` or `receive --connect`."
        )
    }

    /// Reports each attempt, until there is no point in another.
    fn insist(
        &self,
        address: &Address,
        timeout: Duration,
        is_wanted: &Weak<()>,
        report: impl Fn(Result<Contact, Break>),
    ) {
        let began = Instant::now();
        let mut candidates = match address.resolve() {
            Ok(candidates) => candidates,
            Err(error) => return report(Err(error.into())),
        };
        while !candidates.is_empty() && is_wanted.strong_count() > 0 {
            let candidate = candidates.remove(0);
            let outcome = self.dial(candidate, timeout);
            let may_yet_work = match &outcome {
                Ok(_) => return report(outcome),
                Err(Break::Link(error)) => match error.kind() {
                    ErrorKind::PermissionDenied => false,
                    ErrorKind::ConnectionRefused | ErrorKind::NetworkUnreachable => began.elapsed() < REFUSAL_GRACE,
                    _ => true,
                },
                Err(_) => false,
            };
            report(outcome);
            if may_yet_work {
                candidates.push(candidate);
                thread::sleep((began.elapsed() / 4).clamp(STAGGER, 10 * STAGGER));
            }
        }
    }
}
