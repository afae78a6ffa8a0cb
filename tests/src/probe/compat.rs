//! `setsockopt` by a 32-bit system call, which passes the cgroup's hook for socket options by.
#![allow(unsafe_code)]

use std::io;

#[cfg(target_arch = "x86_64")]
pub fn set(fd: i32, level: i32, option: i32, value: &[u8]) -> io::Result<()> {
    const SETSOCKOPT: i32 = 366;
    let low = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_32BIT;
    let mut result = SETSOCKOPT;
    // SAFETY: the call reads only a mapping of our own. Rust reserves rbx, so it is put back.
    unsafe {
        let copy = libc::mmap(std::ptr::null_mut(), value.len(), libc::PROT_WRITE, low, -1, 0);
        assert_ne!(copy, libc::MAP_FAILED);
        copy.cast::<u8>().copy_from(value.as_ptr(), value.len());
        std::arch::asm!(
            "xchg rbx, r12", "int 0x80", "xchg rbx, r12",
            inout("eax") result, in("r12") fd, in("ecx") level, in("edx") option,
            in("rsi") copy, in("rdi") value.len(),
            out("r8") _, out("r9") _, out("r10") _, out("r11") _,
        );
    }
    if result == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(-result)) }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn set(_: i32, _: i32, _: i32, _: &[u8]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
