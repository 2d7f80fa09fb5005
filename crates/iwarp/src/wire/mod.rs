//! What is on the TCP stream: MPA's setup frames, then FPDUs, each holding one DDP segment of an
//! RDMAP message. Before the stream come the datagrams of the port [`mapper`].

mod fpdu;
pub mod mapper;
mod rdmap;
mod setup;
mod terminate;

pub use fpdu::{Header, MAX_FRAME, MAX_PAYLOAD, Opcode, QUEUES, crc_holds, frame_length, payload_within, seal};
pub use rdmap::{AtomicRequest, AtomicResponse, ReadRequest};
pub use setup::{BadSetup, Enhanced, MAX_PRIVATE_DATA, Parsed, ReadyKinds, Role, Setup};
pub use terminate::{Cause, Terminate};
