//! XRC domains.

use std::os::fd::BorrowedFd;
use std::ptr;

use nicless_core::{Refusal, XrcdId, refuse};
use nicless_host::log;
use nicless_host::process::claim::{Company, FileClaim};
use nicless_verbs_sys::*;

use crate::argument::{Ptr, only_known};
use crate::boundary::{Result, or_errno, or_null, set_errno};
use crate::context::ContextHandle;
use crate::object::{Handle, Kind, Session};

pub struct Xrcd {
    pub id: XrcdId,
}

impl Kind for Xrcd {
    type Base = ibv_xrcd;
    type Public = ibv_xrcd;
    const NAME: &str = "the XRC domain";
}

fn create(context: ContextHandle, session: &Session, file: Option<FileClaim>) -> Result<*mut ibv_xrcd> {
    session.create(|_| {
        let id = session.adapter.lock()?.open_xrcd(session.id, file)?;
        Ok((ibv_xrcd { context: context.raw() }, Xrcd { id }))
    })
}

pub extern "C" fn open(context: ContextHandle, attr: Ptr<ibv_xrcd_init_attr>) -> *mut ibv_xrcd {
    const BOTH: u32 = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
    or_null("ibv_open_xrcd", || {
        let (session, attr) = (context.session()?, attr.get("xrcd_init_attr")?);
        session.adapter.lock()?.require_xrc()?;
        only_known("comp_mask", attr.comp_mask, BOTH)?;
        if attr.comp_mask != BOTH {
            refuse!(Invalid, "comp_mask needs both IBV_XRCD_INIT_ATTR_FD and IBV_XRCD_INIT_ATTR_OFLAGS");
        }
        let company = match (attr.oflags & libc::O_CREAT != 0, attr.oflags & libc::O_EXCL != 0) {
            (true, true) => Company::None,
            (true, false) => Company::Any,
            (false, _) => Company::Some,
        };
        if attr.fd == -1 {
            return create(context, session, None);
        }
        // SAFETY: the number is not -1, and the kernel checks that it is open.
        let file = unsafe { BorrowedFd::borrow_raw(attr.fd) };
        let claim = FileClaim::new(&format!("xrc/{}", session.adapter.profile().name), file, company)
            .map_err(|error| Refusal::system(format_args!("open the XRC domain of descriptor {}", attr.fd), error))?;
        if claim.is_some() {
            return create(context, session, claim);
        }
        // This is how programs learn which of them came first. The numbers are Linux's.
        let (errno, why) = match company {
            Company::None => (libc::EINVAL, "has a domain already, and oflags has O_EXCL"),
            _ => (libc::EAGAIN, "has no domain yet, and oflags lacks O_CREAT"),
        };
        log!(Info, "ibv_open_xrcd: the file {why}");
        set_errno(errno);
        Ok(ptr::null_mut())
    })
}

pub extern "C" fn close(xrcd: Handle<Xrcd>) -> i32 {
    or_errno("ibv_close_xrcd", || xrcd.destroy(|xrcd| xrcd.adapter.lock()?.close_xrcd(xrcd.id)))
}
