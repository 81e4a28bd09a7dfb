// Package consensus is one member's part in Raft: the replicated log, elections, linearizable reads and the list of
// members. It is not a public API. Only this package runs hashicorp/raft; package disk implements its storage.
//
// Begin at [Node]. send.go and receive.go connect raft to package transport, and admission.go adds the checks that
// expel a member whose data directory was wiped or rolled back.
//
// # Departures from hashicorp/raft
//
// Each item says what raft v1.7.3 does, what is done here instead and where, and which test fails without that.
// The tests are in this package unless another is named.
//
// Reads:
//   - VerifyLeader counts learners and replies to earlier requests, and does not wait for a new leader's first commit.
//     confirmIndex implements ReadIndex itself. TestAReadNeedsAMajorityOfVotersInTheLeadersTerm.
//   - AppliedIndex means "queued". appliedIndex counts what has been applied. TestAnEntryCountsAsAppliedOnlyOnceItIs.
//
// Replication:
//   - Followers learn of a commit only with the next append. announceCommit sends a notice, which nudgeRaft turns into
//     an empty append. TestANoticeCommitsWithoutAnotherAppend.
//   - A follower commits as far as its own log goes. receiveAppend caps the commit index at what the append has
//     matched. TestAnotherLeadersTailIsNeverCommitted.
//   - A follower cannot match an append against an entry that a snapshot has replaced. receiveAppend skips the part
//     that is already applied. TestAnAppendIsAcceptedAgainAfterItsPredecessorWasCompacted.
//   - The leader sleeps up to 10 s after failed appends. retryWhileLeading shows it no failure.
//     TestRaftSeesNoFailedAppend.
//   - Appends are bounded only by count. sender.AppendEntries splits them at 4 MiB. TestALargeAppendIsSplit.
//   - The heartbeat fast path changes the term outside the main loop. receiveHeartbeat replaces it.
//     TestAHeartbeatIsAnsweredWhileTheLogIsBeingWritten.
//   - The heartbeat interval cannot be set. sendHeartbeats adds more. TestALeaderKeepsToTheHeartbeatInterval.
//   - A leader whose disk has stalled goes on sending heartbeats. mayReplicate silences it.
//     TestALeaderIsSilentWhileItsDiskIsStalledOrLacksItsVote.
//   - Shutdown leaves queued proposals unanswered. Node.Close waits for them first. TestCloseAnswersEveryProposal.
//
// Elections:
//   - A term and a vote take three writes, and a crash between them can give the vote to the previous candidate.
//     Package disk buffers them and writes them together (its TestTermAndVoteAreOneWrite). afterVoteSync and
//     mayReplicate hold back what rests on them. TestAVoteIsGrantedOnlyOnceItIsOnDisk.
//   - An election takes about twice the timeout. watchLeader polls the others, and has the best log campaign at once
//     by a TimeoutNow to itself. TestALeaderThatDisconnectsIsReplacedAtOnce.
//   - The election timeout is fixed. watchLeader adapts and doubles it. TestElectionsBackOffUntilThereIsALeader.
//   - The timer starts an election while the member is still writing its vote. requestVote sends no pre-vote until
//     there has really been silence. TestAMemberThatIsWritingItsVoteAsksForNoPreVote.
//   - A candidate that is not a known voter is refused. receiveVote hides the candidate's id.
//     TestAMemberThatMissedAChangeVotesForTheNewMember.
//   - A candidate that has heard from a leader never forgets it. forgetLeader sends it an append from nobody.
//     TestACandidateThatLostForgetsTheWinnerOnceThatIsGone.
//
// Membership and snapshots:
//   - Replacing a member's record races with the goroutine that replicates to it. withReplicationPaused holds that
//     goroutine meanwhile. TestARecordIsNotReplacedWhileRaftReplicatesToItsMember.
//   - Snapshots are due by count of entries. snapshotTrigger counts bytes too. TestASnapshotIsDueByBytes.
//   - A snapshot that a membership change overtakes is abandoned. takeSnapshot takes it again.
//     Package server's TestSnapshotsSucceedWhileTheMembersChange.
package consensus
