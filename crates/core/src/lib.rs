//! What the verbs mean: domains, keys, queues, states, completions and events.
//!
//! A [`Device`] is a [`Control`] plane, which makes and destroys objects, and workers ([`Nic`]), which
//! post and poll. Each worker moves data through its [`Transport`], which in turn calls the requester
//! and responder rules on [`Verbs`]. Nothing here knows a transport by name, reads a clock or starts a thread.
//!
//! This crate is internal to nicless; its interface may change in any release.

mod address;
mod capture;
mod cm;
mod completion;
mod counter;
mod cq;
mod device;
mod events;
mod explain;
mod fault;
mod fifo;
pub mod limits;
mod locks;
mod memory;
mod multicast;
mod nic;
mod numbers;
mod places;
mod profile;
mod qp;
mod receive_queue;
mod refusal;
mod requester;
mod responder;
mod send_queue;
mod stalls;
mod strict;
mod sweep;
mod table;
mod timers;
mod traffic;
mod transport;
mod verbs;
mod work;
mod xrc;

pub use address::{Address, AhId, Gid, GlobalRoute, Grh};
pub use capture::{CaptureEvent, CaptureSink, Exchange};
pub use cm::{
    CM_QKEY, CmChannel, CmEvent, CmEventKind, CmId, CmIdEntry, CmIndication, CmMessage, CmOptions, CmParams, CmState,
    ConnectOptions, Connector, PortSpace, PrivateDataRoom, Route, ports,
};
pub use completion::{Completion, Opcode, Origin, Status};
pub use counter::{Counter, Counters};
pub use cq::{CqId, CqOptions, Notify};
pub use device::{Control, Device, Paused, Totals};
pub use events::{AsyncEvent, CompletionChannel, Delivered, EventKind, EventQueue, Subject};
pub use fault::{Fault, KeyFault, Rejection};
pub use fifo::Fifo;
pub use limits::Limits;
pub use memory::{Access, Allocation, Binding, DmId, MrId, MwId, Piece, Registration, WindowKind};
pub use nic::{Home, MAX_WORKERS, Nic, Platform, ReceivePoster, SendPoster, Workers, members};
pub use nicless_host::environment::{Environment, Machine};
pub use nicless_host::report::code::Code;
pub use numbers::{Mtu, Psn, Qpn, ack_timeout, rnr_delay};
pub use profile::{Capabilities, GidEntry, GidKind, LinkLayer, Profile, Protocol};
pub use qp::{Qp, QpAttributes, QpCapacity, QpId, QpMask, QpOptions, QpState, Service};
pub use receive_queue::{SrqAttributes, SrqId, SrqOptions};
pub use refusal::{Refusal, RefusalKind};
pub use requester::NextSend;
pub use responder::{Data, Declined, Delivery, MessageEnd, ReceivedDatagram};
pub use send_queue::{Datagram, SendQueue, Wqe};
pub use stalls::Unheard;
pub use table::{Id, SideTable, Table};
pub use timers::Timers;
pub use traffic::Traffic;
pub use transport::{Caller, Notice, Transport};
pub use verbs::{ContextId, PdId, Verbs};
pub use work::{Atomic, Destination, Operation, Payload, Remote, SendFlags, SendRequest, Sge, Tag};
pub use xrc::{XrcRole, XrcdId};
