//! What the nftnl crate has no type for, made from libnftnl's objects and their attributes.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use nftnl::{MsgType, NlMsg, ProtoFamily, Rule, nftnl_sys as sys};

/// The size of a batch's pages. Most batches hold one pin, and libnftnl clears each page.
pub(super) const PAGE: u32 = 16 << 10;
/// libnftnl loses, with no error, a message that is longer than a page. An element takes 40 bytes at most.
pub(super) const ELEMENTS_A_MESSAGE: usize = PAGE as usize / 64;

/// An object's attributes, each an `NFTNL_` constant with a value of the type that libnftnl has for it.
#[derive(Clone, Default)]
pub(super) struct Fields(Vec<(u16, Vec<u8>)>);

pub(super) fn fields() -> Fields {
    Fields::default()
}

impl Fields {
    pub fn bytes(mut self, attribute: u32, value: &[u8]) -> Self {
        self.0.push((attribute as u16, value.to_vec()));
        self
    }

    pub fn number(self, attribute: u32, value: u32) -> Self {
        self.bytes(attribute, &value.to_ne_bytes())
    }

    pub fn text(self, attribute: u32, value: &str) -> Self {
        self.bytes(attribute, &[value.as_bytes(), &[0]].concat())
    }

    /// # Safety
    ///
    /// `object` is null, or a live one of the kind that `set` and the attributes are for.
    unsafe fn fill<T>(
        &self,
        object: *mut T,
        set: unsafe extern "C" fn(*mut T, u16, *const c_void, u32) -> i32,
    ) -> NonNull<T> {
        let object = NonNull::new(object).expect("libnftnl knows it, and has memory");
        for (attribute, value) in &self.0 {
            // SAFETY: libnftnl copies the value.
            let code = unsafe {
                set(object.as_ptr(), *attribute, value.as_ptr().cast(), value.len() as u32)
            };
            assert_eq!(code, 0, "libnftnl knows attribute {attribute}");
        }
        object
    }
}

/// An expression, by its name.
pub(super) struct Expression(pub &'static CStr, pub Fields);

impl nftnl::expr::Expression for Expression {
    fn to_expr(&self, _: &Rule) -> NonNull<sys::nftnl_expr> {
        // SAFETY: it was just allocated, and the rule takes it over.
        unsafe { self.1.fill(sys::nftnl_expr_alloc(self.0.as_ptr()), sys::nftnl_expr_set) }
    }
}

pub(super) enum Object {
    Table,
    Rule,
    Set,
    /// Some of a set's elements. None at all stands for every one.
    Elements(Vec<Fields>),
}

/// A message of an `NFT_MSG_` kind, with its flags, about an object in an inet table.
pub(super) struct Message(pub i32, pub i32, pub Object, pub Fields);

impl Message {
    /// For a question, which goes outside any batch.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut buffer = vec![0_u8; nftnl::nft_nlmsg_maxsize() as usize];
        // SAFETY: the buffer has the size that `write` asks for.
        unsafe { self.write(buffer.as_mut_ptr().cast(), 0, MsgType::Add) };
        buffer.truncate(u32::from_ne_bytes([0, 1, 2, 3].map(|at| buffer[at])) as usize);
        buffer
    }
}

// SAFETY: names are short, and the number of elements is checked.
unsafe impl NlMsg for Message {
    unsafe fn write(&self, buffer: *mut c_void, sequence: u32, _: MsgType) {
        let Self(kind, flags, object, fields) = self;
        let (kind, family, flags) = (*kind as u16, ProtoFamily::Inet as u16, *flags as u16);
        // SAFETY: each object is ours from its allocation to its release, which takes a set's
        // elements with it. The caller vouches for the buffer.
        unsafe {
            let header = sys::nftnl_nlmsg_build_hdr(buffer.cast(), kind, family, flags, sequence);
            match object {
                Object::Table => {
                    let table = fields.fill(sys::nftnl_table_alloc(), sys::nftnl_table_set_data);
                    sys::nftnl_table_nlmsg_build_payload(header, table.as_ptr());
                    sys::nftnl_table_free(table.as_ptr());
                }
                Object::Rule => {
                    let rule = fields.fill(sys::nftnl_rule_alloc(), sys::nftnl_rule_set_data);
                    sys::nftnl_rule_nlmsg_build_payload(header, rule.as_ptr());
                    sys::nftnl_rule_free(rule.as_ptr());
                }
                Object::Set => {
                    let set = fields.fill(sys::nftnl_set_alloc(), sys::nftnl_set_set_data);
                    sys::nftnl_set_nlmsg_build_payload(header, set.as_ptr());
                    sys::nftnl_set_free(set.as_ptr());
                }
                Object::Elements(elements) => {
                    assert!(elements.len() <= ELEMENTS_A_MESSAGE);
                    let set = fields.fill(sys::nftnl_set_alloc(), sys::nftnl_set_set_data);
                    for fields in elements {
                        let element =
                            fields.fill(sys::nftnl_set_elem_alloc(), sys::nftnl_set_elem_set);
                        sys::nftnl_set_elem_add(set.as_ptr(), element.as_ptr());
                    }
                    sys::nftnl_set_elems_nlmsg_build_payload(header, set.as_ptr());
                    sys::nftnl_set_free(set.as_ptr());
                }
            }
        }
    }
}

/// One of nftnl's own messages, to which the kernel replies only if it fails. A reply for each rule
/// would overflow the socket's queue in a user namespace, where that cannot be made longer.
pub(super) struct Quiet<'a, T>(pub &'a T);

// SAFETY: it writes as much as `T` does.
unsafe impl<T: NlMsg> NlMsg for Quiet<'_, T> {
    unsafe fn write(&self, buffer: *mut c_void, sequence: u32, kind: MsgType) {
        // SAFETY: the caller vouches for the buffer, at whose start `T` puts a header.
        unsafe {
            self.0.write(buffer, sequence, kind);
            (*buffer.cast::<libc::nlmsghdr>()).nlmsg_flags &= !(libc::NLM_F_ACK as u16);
        }
    }
}
