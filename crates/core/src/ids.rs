//! The ids by which objects name each other, without depending on what those hold.

use crate::table::Id;

/// What an id names.
pub mod kind {
    pub enum Context {}
    pub enum Pd {}
    pub enum Mr {}
    pub enum Mw {}
    pub enum Cq {}
    pub enum Srq {}
    pub enum Qp {}
    pub enum Xrcd {}
}

pub type ContextId = Id<kind::Context>;
pub type PdId = Id<kind::Pd>;
pub type MrId = Id<kind::Mr>;
pub type MwId = Id<kind::Mw>;
pub type CqId = Id<kind::Cq>;
pub type SrqId = Id<kind::Srq>;
pub type QpId = Id<kind::Qp>;
pub type XrcdId = Id<kind::Xrcd>;
