package request

import pb "github.com/muster/muster/proto/muster/v1"

// ConcernsAlarms reports whether a request is needed to see or clear an alarm,
// so that even a member whose state is corrupt must take it.
func ConcernsAlarms(req *pb.Request) bool {
	return req.GetGetStatus() != nil || req.GetSetAlarm() != nil || req.GetLogin() != nil
}
