//! Kernel requests particular to the guests of virtual machines.

use crate::{Context, Result, checked};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Instant;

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

/// A reading of the processor's time stamp counter.
pub struct TimestampCounter {
    time: Instant,
    ticks: u64,
}

impl TimestampCounter {
    pub fn read() -> Self {
        // A reading that was interrupted is dropped for the tightest of several.
        let bracket = |_| {
            let (time, ticks) = (Instant::now(), ticks());
            (time.elapsed(), time, ticks)
        };
        let (_, time, ticks) = (0..8).map(bracket).min().expect("there are eight");
        Self { time, ticks }
    }

    /// The counter's rate since this reading. A millisecond gives four digits.
    pub fn khz(&self) -> u128 {
        let now = Self::read();
        u128::from(now.ticks.wrapping_sub(self.ticks)) * 1_000_000
            / (now.time - self.time).as_nanos().max(1)
    }
}

fn ticks() -> u64 {
    cfg_select! {
        // SAFETY: every x86-64 processor has this instruction.
        target_arch = "x86_64" => unsafe { std::arch::x86_64::_rdtsc() },
        _ => 0,
    }
}
