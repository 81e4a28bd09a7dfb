package main

import "time"

var trials = []trial{
	{name: "put-512", peer: "etcd", run: onCluster(putCost(512)), figures: []figure{
		atLeast("etcd API put, 512 clients", "/s", 1.8),
		atMost("etcd API put, 512 clients, p99", " ms", 1),
		atMost("Server CPU for each put, 512 clients", " µs", 0.4),
	}},
	{name: "put-64", peer: "etcd", run: onCluster(rateAndTail("put", 64)), figures: []figure{
		atLeast("etcd API put, 64 clients", "/s", 1.5),
		atMost("etcd API put, 64 clients, p99", " ms", 1),
	}},
	{name: "put-1", peer: "etcd", run: onCluster(rateAndTail("put", 1)), figures: []figure{
		atLeast("etcd API put, 1 client", "/s", 1),
		atMost("etcd API put, 1 client, p99", " ms", 1),
	}},
	{name: "get", peer: "etcd", run: onCluster(gets), figures: []figure{
		atLeast("etcd API get, 256 clients", "/s", 1.5),
		atLeast("etcd API get, 1 client", "/s", 1.5),
	}},
	{name: "barrier", peer: "etcd", run: onCluster(etcdBarrier), figures: []figure{
		atMost("etcd API barrier, 8,192 ranks", " ms", 0.66),
		noMoreThan("etcd API barrier, 8,192 ranks, puts refused", "", 0),
	}},
	{name: "native", peer: "etcd put", run: onCluster(nativeWrites), figures: []figure{
		atLeast("Native set, 512 callers", "/s", 10),
		atLeast("Native add, 512 callers", "/s", 10),
	}},
	{name: "gap-killed", peer: "etcd", run: onCluster(writeGap(kill)), figures: []figure{
		atMost("Longest gap in writes, leader killed", " ms", 0.1),
	}},
	{name: "gap-frozen", peer: "etcd", run: onCluster(writeGap(freeze)), figures: []figure{
		atMost("Longest gap in writes, leader frozen", " ms", 0.3),
	}},
	{name: "resume-sync-150", peer: "etcd", run: machines{sync: 150 * time.Millisecond}.writesResume, figures: []figure{
		atMost("Writes resume, leader killed, 150 ms more for each sync", " ms", 1),
	}},
	{name: "resume-sync-400", peer: "etcd", run: machines{sync: 400 * time.Millisecond}.writesResume, figures: []figure{
		atMost("Writes resume, leader killed, 400 ms more for each sync", " ms", 1),
	}},
	{name: "resume-distant", peer: "etcd", run: machines{roundTrip: 80 * time.Millisecond}.writesResume,
		figures: []figure{
			atMost("Writes resume, leader killed, members 80 ms apart", " ms", 1),
		}},
	{name: "wake", peer: "etcd", run: onCluster(followerWakes), figures: []figure{
		atMost("A waiter on a follower wakes", " ms", 2),
		atMost("A waiter on a follower wakes, p99", " ms", 2),
	}},
	{name: "rejoin", peer: "etcd", long: true, run: onCluster(followerRejoins), figures: []figure{
		atMost("A follower back after 15 s is current", " ms", 2),
	}},
	{name: "tcpstore", peer: "PyTorch", run: onMuster(tcpstoreBarrier), figures: []figure{
		atMost("TCPStore barrier, 8,192 ranks, through a proxy", " ms", 1.5),
	}},
	{name: "join", long: true, run: onMuster(hostsJoin), figures: []figure{
		noMoreThan("12,288 hosts of 8 ranks join and pass a barrier", " s", 15),
		noMoreThan("The same, over the time for a tenth of them", "x", 12),
	}},
	{name: "restart-job", peer: "torchrun", long: true, run: onMuster(survivorsTrainAgain), figures: []figure{
		atMost("A node of three dies: the others train again", " s", 0.4),
	}},
	{name: "leases", long: true, run: onMuster(leasesOutliveLeader), figures: []figure{
		noMoreThan("100,000 leases of 10 s, a minute, leader killed: lost", "", 0),
	}},
	{name: "million", peer: "etcd", long: true, run: onCluster(millionKeys), figures: []figure{
		atMost("Memory of a member at 1M keys", " MB", 1),
		atMost("Restart of the cluster at 1M keys", " s", 0.5),
	}},
	{name: "overwrites", long: true, run: onMuster(overwrites), figures: []figure{
		noMoreThan("10M overwrites of 1,000 keys: peak memory, second half over first", "x", 1.1),
		noMoreThan("10M overwrites of 1,000 keys: peak disk, second half over first", "x", 1.1),
	}},
	{name: "idle", peer: "etcd", long: true, run: onCluster(idleCPU), figures: []figure{
		atMost("CPU of an idle cluster", "% of a core", 1),
	}},
	{name: "saturated", long: true, run: onMuster(saturated), figures: []figure{
		noMoreThan("Elections in 5 minutes of saturated CPU", "", 0),
	}},
}
