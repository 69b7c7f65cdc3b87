//! A link with a rate, a delay and losses, for kernels without netem. `relay.py` starts it.
//!
//! Its standard input is a TUN device, whose packets it holds for as long as the link would and then writes back.
//! Its arguments are the megabits of each host's cable, the delay in milliseconds, the percentage that is lost,
//! and the milliseconds that a packet may wait for a cable before it is dropped.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::error::Error;
use std::fs::File;
use std::io::{Read, Write, stdin};
use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::{Duration, Instant};

/// When it is due, its number, and its bytes.
type Packet = (Instant, u64, Vec<u8>);

fn deliver(packets: Receiver<Packet>, mut device: File) {
    let mut held = BinaryHeap::new();
    loop {
        match packets.try_recv() {
            Ok(packet) => held.push(Reverse(packet)),
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => match held.peek() {
                None => held.extend(packets.recv().map(Reverse)),
                // A packet that comes meanwhile is seldom due sooner, so it need not wake this thread.
                Some(Reverse((due, ..))) if *due > Instant::now() => {
                    std::thread::sleep(
                        (*due - Instant::now().min(*due)).min(Duration::from_micros(500)),
                    );
                }
                Some(_) => drop(held.pop().map(|Reverse((.., bytes))| device.write(&bytes))),
            },
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let numbers = std::env::args().skip(1).map(|text| text.parse());
    let [megabits, delay_ms, loss, queue_ms]: [f64; 4] =
        numbers.collect::<Result<Vec<_>, _>>()?[..].try_into()?;
    let mut device = File::from(stdin().as_fd().try_clone_to_owned()?);
    let ((queue, packets), copy) = (channel(), device.try_clone()?);
    std::thread::spawn(|| deliver(packets, copy));

    // By address, when each host's cable is free to send and to receive.
    let (mut sent_by, mut received_by) = (HashMap::new(), HashMap::new());
    let (mut buffer, mut dice) = (vec![0; 1 << 16], 1u64);
    let overflows = |wait: Duration| wait.as_secs_f64() * 1e3 > queue_ms;
    for number in 0.. {
        let len = device.read(&mut buffer)?;
        let (now, duration) = (
            Instant::now(),
            Duration::from_secs_f64(8e-6 * len as f64 / megabits),
        );
        let [source, destination] = [12, 16].map(|start| buffer[start..start + 4].to_vec());
        let sender = sent_by.entry(source).or_insert(now);
        let start = now.max(*sender);
        if overflows(start - now) {
            continue;
        }
        *sender = start + duration;
        dice = dice.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        if (dice >> 32) as f64 >= loss / 100.0 * f64::from(u32::MAX) {
            let receiver = received_by.entry(destination).or_insert(now);
            *receiver = (start + Duration::from_secs_f64(delay_ms / 1e3)).max(*receiver) + duration;
            queue.send((*receiver, number, buffer[..len].to_vec()))?;
        }
    }
    Ok(())
}
