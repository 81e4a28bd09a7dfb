package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/disk"
)

const (
	// joinTime outlasts an outage of the others, or a network that comes up after its host.
	joinTime = 2 * time.Minute
	// joinRound is how long a new member asks before it logs why it has no answer.
	joinRound = 5 * time.Second
)

// join finds the identity of a member that was added to a running cluster, by
// asking the others in the initial cluster. flags is the identity that they describe.
func join(ctx context.Context, config consensus.Config, flags disk.Identity) (disk.Identity, error) {
	others, err := consensus.ParseMembers(flags.Members)
	if err != nil {
		return flags, err
	}
	i := slices.IndexFunc(others, func(m consensus.Member) bool { return m.ID == flags.MemberID })
	self := others[i]
	others = slices.Delete(others, i, i+1)
	if len(others) == 0 {
		return flags, permanent(errors.New("it holds no member, and --initial-cluster names no other through " +
			"which to join. Correct --data-dir, or use --initial-cluster-state=new if the whole cluster is new"))
	}
	for deadline := time.Now().Add(joinTime); ; {
		list, err := askForMembers(ctx, config, others)
		switch {
		case err == nil:
			identity, err := identityIn(list, self)
			if err != nil {
				err = permanent(err)
			}
			return identity, err
		case ctx.Err() != nil:
			return flags, fmt.Errorf("it holds no member, and stopped waiting for the cluster to join: %w", ctx.Err())
		case time.Now().After(deadline):
			return flags, fmt.Errorf("it holds no member, and no member of the cluster to join has answered in %v: %w",
				joinTime, err)
		}
		config.Logger.Warn("the data directory holds no member; waiting for the cluster to join", "cause", err)
	}
}

// askForMembers returns the first answer, or why each member gave none.
func askForMembers(ctx context.Context, config consensus.Config, members []consensus.Member) (*pb.MemberList, error) {
	ctx, cancel := context.WithTimeout(ctx, joinRound)
	defer cancel()
	lists, failures := make([]*pb.MemberList, len(members)), make([]error, len(members))
	var asking sync.WaitGroup
	for i, member := range members {
		asking.Go(func() {
			for again := true; again; again = wake.After(ctx, newMemberPause) {
				list, err := consensus.ListMembers(ctx, config, member)
				if lists[i] = list; err == nil {
					cancel()
				} else if failures[i] == nil || ctx.Err() == nil {
					failures[i] = fmt.Errorf("%s: %w", member, err)
				}
			}
		})
	}
	asking.Wait()
	if list := cmp.Or(lists...); list != nil {
		return list, nil
	}
	return nil, errors.Join(failures...)
}

// identityIn finds self by its peer addresses.
func identityIn(list *pb.MemberList, self consensus.Member) (disk.Identity, error) {
	identity := disk.Identity{ClusterID: list.GetClusterId(), Joined: true}
	nameTaken := false
	for _, listed := range list.GetMembers() {
		member, err := consensus.ParseMember(listed.GetId(), listed.GetName(), listed.GetPeerUrls())
		switch {
		case err != nil:
			return identity, err
		case !member.SharesAddress(self):
			nameTaken = nameTaken || member.Name == self.Name
		case listed.GetStarted():
			return identity, errWiped(member.String())
		case member.Name != "" && member.Name != self.Name:
			return identity, fmt.Errorf("the member at %s was added as %q, not %q; correct --name",
				strings.Join(member.URLs, ","), member.Name, self.Name)
		default:
			identity.MemberID, member.Name = member.ID, self.Name
		}
		stored := disk.Member{ID: member.ID, Name: member.Name, PeerURLs: member.URLs}
		identity.Members = append(identity.Members, stored)
	}
	switch urls := strings.Join(self.URLs, ","); {
	case nameTaken:
		return identity, fmt.Errorf("the cluster's member %s is not at %s; see 'muster member list'", self.Name, urls)
	case identity.MemberID == 0:
		return identity, fmt.Errorf("the cluster has no member at %s; "+
			"first run 'muster member add %s --peer-urls %[1]s'", urls, self.Name)
	}
	return identity, nil
}
