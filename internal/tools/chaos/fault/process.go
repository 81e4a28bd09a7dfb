package fault

var processFaults = []Fault{
	{Name: "kill-leader", About: "kill the leader", inject: always(func(s *faultEnv) { s.hitLeader().Kill() })},
	{Name: "kill-follower", About: "kill a follower", inject: always(func(s *faultEnv) { s.hitFollower().Kill() })},
	{Name: "kill-majority", About: "kill the leader and the rest of a quorum", Outage: true,
		inject: always(func(s *faultEnv) {
			for _, m := range s.hit(append(s.minority(), s.followers[len(s.followers)-1])...) {
				m.Kill()
			}
		})},
	{Name: "kill-all", About: "kill every member at once", Outage: true, inject: always(func(s *faultEnv) {
		s.hit(s.Members...)
		s.KillAll()
	})},
	{Name: "stop-leader", About: "stop the leader with SIGTERM", inject: func(s *faultEnv) error {
		return s.hitLeader().Terminate(s.ctx)
	}},
	{Name: "pause-leader", About: "freeze the leader", inject: always(func(s *faultEnv) { s.hitLeader().Pause() })},
	{Name: "pause-follower", About: "freeze a follower", inject: always(func(s *faultEnv) { s.hitFollower().Pause() })},
	// What the leader logs meanwhile commits when the followers resume, perhaps after its callers have timed out.
	{Name: "pause-followers", About: "freeze every member but the leader", Outage: true,
		inject: always(func(s *faultEnv) {
			for _, m := range s.hit(s.followers...) {
				m.Pause()
			}
		})},
	{Name: "pause-all", About: "freeze every member", Outage: true, inject: always(func(s *faultEnv) {
		for _, m := range s.hit(s.Members...) {
			m.Pause()
		}
	})},
}
