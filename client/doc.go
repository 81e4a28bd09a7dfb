// Package client is the Go client of a muster cluster. Start with [New].
//
// Every call is linearizable, and a write is applied at most once. When a
// member dies, falls silent or loses its quorum, the client moves to another and
// its calls, waits and watches carry on there. A call is therefore held until
// its context ends: give it a deadline, and write no retry loop.
//
// A [Client] is safe for concurrent use. All its callers share one batched
// stream, so one Client for each process is best.
//
// # Where to look
//
//   - Keys: [Client.Set], [Client.Get], [Client.WaitGet], [Client.Add], [Client.List] and [Client.WithPrefix]
//   - Transactions: [If] and [Client.Txn]
//   - Watches: [Client.Watch] and [Client.WatchPrefix]
//   - Leases: [Client.Grant], [Client.KeepAlive] and [Client.NewRegistration]
//   - Barriers: [Client.Barrier] and [Client.Gather]
//   - Jobs: [Client.SubmitFolder], [Client.JobLogs] and [Client.WaitJob]
//   - Administration: [Client.Status], [Client.Members], [Client.Nodes] and [Client.Users]
//   - Rendezvous rounds, queues and all else: [Client.Do]
package client
