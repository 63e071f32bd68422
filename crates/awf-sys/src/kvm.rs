//! Kernel requests particular to the guests of virtual machines.

use crate::{Context, Result, checked};
use std::fs::File;
use std::os::fd::AsRawFd;

/// Credits `seed` to the kernel's random number generator and makes it take effect at once.
pub fn seed_randomness(seed: &[u8; 32]) -> Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    #[repr(C)]
    struct Entropy {
        bits: libc::c_int,
        length: libc::c_int,
        bytes: [u8; 32],
    }
    let entropy = Entropy { bits: 256, length: 32, bytes: *seed };
    let random = File::open("/dev/urandom").to("open /dev/urandom")?;
    // SAFETY: the first request reads a `rand_pool_info`, laid out above; the second reads nothing.
    unsafe {
        checked(libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &raw const entropy))
            .and_then(|_| checked(libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG)))
    }
    .map(drop)
    .to("seed the random number generator")
}

/// The rate of the processor's time stamp counter, measured over two milliseconds.
#[cfg(target_arch = "x86_64")]
pub fn timestamp_khz() -> u128 {
    // A reading that was interrupted is dropped for the tightest of several.
    let reading = || {
        let bracket = |_| {
            let before = std::time::Instant::now();
            // SAFETY: every x86-64 processor has this instruction.
            let ticks = unsafe { std::arch::x86_64::_rdtsc() };
            (before.elapsed(), before, ticks)
        };
        (0..8).map(bracket).min().expect("there are eight")
    };
    let (_, start, first) = reading();
    std::thread::sleep(std::time::Duration::from_millis(2));
    let (_, end, last) = reading();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}

/// Other processors have no such counter.
#[cfg(not(target_arch = "x86_64"))]
pub fn timestamp_khz() -> u128 {
    0
}
