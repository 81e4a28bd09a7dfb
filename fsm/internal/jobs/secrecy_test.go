package jobs_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// secure turns access control on, after which the lab can only read.
func (l *lab) secure(users map[string]*pb.Permission) {
	commands := []*pb.AuthCommand{
		{Action: pb.AuthCommand_ACTION_ADD_USER, User: "root"}, {Action: pb.AuthCommand_ACTION_GRANT_ROLE, User: "root", Role: "root"},
	}
	for name, permission := range users {
		commands = append(commands,
			&pb.AuthCommand{Action: pb.AuthCommand_ACTION_ADD_USER, User: name},
			&pb.AuthCommand{Action: pb.AuthCommand_ACTION_ADD_ROLE, Role: name},
			&pb.AuthCommand{Action: pb.AuthCommand_ACTION_GRANT_ROLE, User: name, Role: name},
			&pb.AuthCommand{Action: pb.AuthCommand_ACTION_GRANT_PERMISSION, Role: name, Permission: permission})
	}
	for _, command := range append(commands, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_ENABLE}) {
		l.log.Must(auth.Command(command))
	}
}

func (l *lab) askAs(user string, req *pb.Request) *pb.JobResult {
	guard := l.machine.Guard(&logpb.Principal{CertificateName: user}, req)
	require.Nil(l, guard.Check())
	response := &pb.Response{Jobs: l.ask(req)}
	require.Nil(l, guard.Release(response))
	return response.GetJobs()
}

func TestACallerSeesOnlyTheTeamsThatItMayUse(t *testing.T) {
	l := newLab(t, 4)
	l.submit("a", 1, 1, team("ours"))
	l.submit("b", 1, 1, team("theirs"))
	l.log.Must(ops.SetTeamCap(&pb.SetTeamCap{Team: "capped", Gpus: new(uint32(8))}))
	l.secure(map[string]*pb.Permission{"ana": auth.Jobs("ours"), "agent": auth.Agent, "operator": auth.Nodes})
	all := []string{"capped", "ours", "theirs"}
	for user, want := range map[string][]string{"ana": {"ours"}, "agent": nil, "operator": all, "root": all} {
		var names []string
		for _, team := range l.askAs(user, ops.ListTeams()).GetTeams() {
			names = append(names, team.GetName())
		}
		assert.Equal(t, want, names, user)
	}
}

func TestNoAnswerNamesAJobThatItsCallerMayNotSee(t *testing.T) {
	l, ours, theirs := newLab(t, 4), team("ours"), team("secret-team")
	l.submit("victim", 1, 1, ours, spot)
	l.submit("secret-spot1", 1, 1, theirs, spot)
	l.submit("secret-spot2", 1, 2, theirs, spot)
	l.submit("secret-vip", 1, 4, theirs, premium)
	l.submit("hasty", 1, 1, ours, failFast)
	l.submit("first", 1, 4, ours, premium, high)
	l.submit("behind", 1, 1, ours)
	l.secure(map[string]*pb.Permission{"ana": auth.Jobs("ours"), "operator": auth.Nodes})

	assert.Equal(t, "evicted for a premium job of another team", l.status("victim").GetReason())
	assert.Contains(t, l.status("hasty").GetReason(), "is held for a job of another team,")
	assert.Contains(t, l.why("first"), "room is reserved for it, and waits for victim, and 2 jobs of other teams to stop")
	questions := []*pb.Request{ops.ListNodes(), ops.ListJobs(&pb.ListJobs{})}
	for _, id := range []string{"victim", "hasty", "first", "behind"} {
		questions = append(questions, ops.ExplainJob(id))
	}
	for _, question := range questions {
		assert.NotContains(t, l.askAs("ana", question).String(), "secret-")
	}

	inTheWay := func(user string) (jobs []string) {
		for _, obstacle := range l.askAs(user, ops.ExplainJob("first")).GetExplanation().GetInTheWay() {
			jobs = append(jobs, obstacle.GetId()+" "+obstacle.GetTeam())
		}
		return jobs
	}
	onNode := func(user string) []string { return l.askAs(user, ops.ListNodes()).GetNodes()[0].GetJobs() }
	assert.Equal(t, []string{"victim ours", "- -", "- -"}, inTheWay("ana"))
	assert.Equal(t, []string{"victim"}, onNode("ana"))
	for _, user := range []string{"operator", "root"} {
		assert.Equal(t, []string{"victim ours", "secret-spot1 secret-team", "secret-spot2 secret-team"}, inTheWay(user))
		assert.Equal(t, []string{"victim", "secret-spot1", "secret-spot2"}, onNode(user))
	}
}
