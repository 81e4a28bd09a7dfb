package jobfiles

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/codepack"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/jobfiles/codestore"
)

// A member stores or confirms its copy at most holdTimeout before the code counts as replicated, and a job must name
// the code within replicatedTTL after that. keepTime is longer than the two together.
const (
	holdTimeout   = 4 * time.Minute
	replicatedTTL = 5 * time.Minute
	keepTime      = 10 * time.Minute

	// chunkTimeout limits the wait for a peer to return one chunk of code.
	chunkTimeout = 10 * time.Second
	// recheckAfter is how long a verified copy is trusted for further submissions.
	recheckAfter = time.Minute
)

type codeKey struct {
	sha256 string
	bytes  int64
}

func keyOf(code *pb.JobCode) codeKey { return codeKey{code.GetSha256(), code.GetBytes()} }

// Put returns once a majority has the code on disk. It calls fill only if this member lacks it.
func (s *Service) Put(ctx context.Context, code *pb.JobCode, fill func(io.Writer) error) error {
	if err := codepack.Validate(code); err != nil {
		return err
	}
	return s.uploads.with(ctx, func() error {
		err := s.track(func() error {
			if err := s.check(ctx, code, recheckAfter); !errors.Is(err, errNoCopy) {
				return err
			}
			return s.store.Put(code, fill, codepack.Check)
		})
		if err != nil {
			return err
		}
		return s.replicate(ctx, code)
	})
}

// replicate asks every peer to fetch the code, and waits until a majority has it.
func (s *Service) replicate(ctx context.Context, code *pb.JobCode) error {
	self, peers := s.cluster.Members()
	outcomes := make(chan error, len(peers))
	holders := 0
	asked := 0
	if !self.Learner {
		holders++
	}
	for _, peer := range peers {
		if !peer.Learner {
			asked++
		}
		go func() {
			_, err := s.call(s.ctx, peer.ID, &peerpb.FilesCall{Call: &peerpb.FilesCall_Hold{Hold: code}}, holdTimeout)
			if err != nil {
				err = fmt.Errorf("%s: %w", peer, err)
			}
			if !peer.Learner {
				outcomes <- err
			}
		}()
	}
	voters := holders + asked
	var failures []string
	reason := pb.Code_CODE_NO_QUORUM
	for ; holders <= voters/2; asked-- {
		if asked == 0 {
			slices.Sort(failures)
			return pb.Errorf(reason, "only %d of %d members have stored the code (%s)",
				holders, voters, strings.Join(failures, "; "))
		}
		select {
		case err := <-outcomes:
			if err == nil {
				holders++
				continue
			}
			if failures = append(failures, err.Error()); backend.HasCode(err, pb.Code_CODE_NO_SPACE) {
				reason = pb.Code_CODE_NO_SPACE
			}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	s.markReplicated(code)
	for _, peer := range peers {
		// Only a submitter that fails over needs this message. If it is lost, the submitter uploads again.
		held := &peerpb.FilesCall{Call: &peerpb.FilesCall_Held{Held: code}}
		go s.call(s.ctx, peer.ID, held, chunkTimeout) //nolint:errcheck // see above
	}
	return nil
}

func (s *Service) markReplicated(code *pb.JobCode) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.replicatedAt[keyOf(code)] = time.Now()
}

// IsReplicated reports whether a job may name the code: a majority is known to have it, and will keep it until the
// job is in the log. It does not block.
func (s *Service) IsReplicated(code *pb.JobCode) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(s.replicatedAt[keyOf(code)]) < replicatedTTL
}

// Open verifies and opens the local copy, and fetches one first if necessary.
func (s *Service) Open(ctx context.Context, code *pb.JobCode) (*os.File, error) {
	if err := s.obtain(ctx, code, 0, 0); err != nil {
		return nil, err
	}
	return s.store.Unverified(code)
}

// Gather is like Open, for a reader that will call Unverified later. It returns false, nil if no member has the code.
func (s *Service) Gather(ctx context.Context, code *pb.JobCode) (found bool, err error) {
	err = s.obtain(ctx, code, 0, 0)
	if noMemberHas(err) || backend.HasCode(err, pb.Code_CODE_NO_QUORUM) && s.isLost(code) {
		return false, nil
	}
	return err == nil, err
}

// Unverified opens this member's copy, for a reader that will verify it.
func (s *Service) Unverified(code *pb.JobCode) (*os.File, error) { return s.store.Unverified(code) }

// Keep pins the code until ctx ends, even if its jobs end.
func (s *Service) Keep(ctx context.Context, code *pb.JobCode) {
	own := &pb.JobCode{Sha256: code.GetSha256(), Bytes: code.GetBytes()}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.kept[own] = struct{}{}
	context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.kept, own)
	})
}

// neededCode returns the code of the jobs that have not ended, and the code that Keep has pinned.
func (s *Service) neededCode() []*pb.JobCode {
	ofJobs := s.cluster.NeededCode()
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.AppendSeq(slices.Clip(ofJobs), maps.Keys(s.kept))
}

var errNoCopy = errors.New("no sound copy")

// check verifies the local copy, unless that was done within maxAge.
func (s *Service) check(ctx context.Context, code *pb.JobCode, maxAge time.Duration) error {
	if time.Since(s.store.Want(code)) < maxAge {
		return nil
	}
	err := s.hashings.with(ctx, func() error { return s.store.Verify(code) })
	if errors.Is(err, codestore.ErrDamaged) {
		s.logger.Warn("replacing a damaged copy of a job's code", "sha256", code.GetSha256(), "cause", err)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return errNoCopy
}

// obtain makes sure that this member has a valid copy. If it must fetch one, it asks the member likely first.
func (s *Service) obtain(ctx context.Context, code *pb.JobCode, likely uint64, maxAge time.Duration) error {
	if err := codepack.Validate(code); err != nil {
		return err
	}
	done := s.obtaining.DoChan(fmt.Sprint(keyOf(code)), func() (any, error) {
		return nil, s.track(func() error {
			if err := s.check(s.ctx, code, maxAge); !errors.Is(err, errNoCopy) {
				return err
			}
			return s.fetches.with(s.ctx, func() error { return s.fetch(code, likely) })
		})
	})
	select {
	case result := <-done:
		return result.Err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// fetch fails with NOT_FOUND only if every peer has answered.
func (s *Service) fetch(code *pb.JobCode, likely uint64) error {
	self, peers := s.cluster.Members()
	// Start with the last good source, or a silent peer could cost a timeout for every archive of a long queue.
	likely = cmp.Or(likely, s.lastSource.Load())
	if i := slices.IndexFunc(peers, func(m consensus.Member) bool { return m.ID == likely }); i > 0 {
		peers = slices.Concat(peers[i:], peers[:i])
	}
	failures := []string{self.Name + ": " + errNoCopy.Error()}
	reason := pb.Code_CODE_NOT_FOUND
	for _, peer := range peers {
		fill := func(to io.Writer) error { return s.pull(peer.ID, code, to) }
		err := s.store.Put(code, fill, nil)
		// The limit applies to new code only. A job must not fail because its agent asks a member whose store is full.
		if backend.HasCode(err, pb.Code_CODE_NO_SPACE) && s.needed(code) {
			err = s.store.PutBeyondLimit(code, fill)
		}
		switch pb.AsError(err).GetCode() {
		case pb.Code_CODE_NOT_FOUND, pb.Code_CODE_INVALID: // the peer has no copy, or a damaged one
		case pb.Code_CODE_NO_SPACE:
			return err
		default:
			if err == nil {
				s.lastSource.Store(peer.ID)
				return nil
			}
			reason = pb.Code_CODE_NO_QUORUM
		}
		failures = append(failures, fmt.Sprintf("%s: %v", peer, err))
	}
	return pb.Errorf(reason, "no member has given the code %.12s (%s)", code.GetSha256(), strings.Join(failures, "; "))
}

func (s *Service) needed(code *pb.JobCode) bool {
	return slices.ContainsFunc(s.neededCode(), func(c *pb.JobCode) bool { return keyOf(c) == keyOf(code) })
}

func (s *Service) pull(from uint64, code *pb.JobCode, to io.Writer) error {
	for offset := int64(0); offset < code.GetBytes(); offset += backend.ChunkBytes {
		read := &peerpb.ReadCode{Code: code, Offset: offset}
		answer, err := s.call(s.ctx, from, &peerpb.FilesCall{Call: &peerpb.FilesCall_ReadCode{ReadCode: read}},
			chunkTimeout)
		if err == nil {
			_, err = to.Write(answer.GetData())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// readCode returns one unverified chunk. The peer verifies the whole archive.
func (s *Service) readCode(read *peerpb.ReadCode) (*pb.FileAnswer, error) {
	if err := codepack.Validate(read.GetCode()); err != nil {
		return nil, err
	}
	file, err := s.store.Unverified(read.GetCode())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, pb.Errorf(pb.Code_CODE_NOT_FOUND, "no copy")
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	data := make([]byte, min(backend.ChunkBytes, read.GetCode().GetBytes()))
	n, err := file.ReadAt(data, read.GetOffset())
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return &pb.FileAnswer{Data: data[:n]}, err
}
