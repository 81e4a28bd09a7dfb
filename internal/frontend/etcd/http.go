package etcd

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/etcdserverpb/gw"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/grpccodec"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/frontend/clientport"
	recipepb "github.com/muster/muster/proto/etcd"
)

// maxBodyBytes leaves room for the largest request in base64.
const maxBodyBytes = request.MaxBytes * 3 / 2

var jsonFormat = &boundedJSON{runtime.JSONPb{
	MarshalOptions:   protojson.MarshalOptions{UseProtoNames: true},
	UnmarshalOptions: protojson.UnmarshalOptions{DiscardUnknown: true},
}}

// boundedJSON refuses a request with too many parts before it decodes them.
type boundedJSON struct{ runtime.JSONPb }

func (j *boundedJSON) Unmarshal(text []byte, into any) error {
	// Each message begins with a brace, and each further item of a list with a comma. Base64 has neither.
	if max(bytes.Count(text, []byte("{")), bytes.Count(text, []byte(","))) > grpccodec.MaxParts {
		return grpccodec.ErrTooManyParts
	}
	return j.JSONPb.Unmarshal(text, into)
}

func (j *boundedJSON) NewDecoder(body io.Reader) runtime.Decoder {
	texts := json.NewDecoder(body)
	return runtime.DecoderFunc(func(into any) error {
		var text json.RawMessage
		if err := texts.Decode(&text); err != nil {
			return err
		}
		return j.Unmarshal(text, into)
	})
}

func (f *frontend) registerHTTP(port *clientport.Port) {
	// Any web page can make a browser post to loopback, or post with the user's client certificate.
	gateway := http.NewCrossOriginProtection().Handler(http.MaxBytesHandler(newGateway(port.Self), maxBodyBytes))
	port.HTTP.Handle("/v3/", gateway)
	port.HTTP.HandleFunc("/v3beta/", func(w http.ResponseWriter, r *http.Request) {
		r = r.Clone(r.Context())
		r.URL.Path = strings.Replace(r.URL.Path, "/v3beta/", "/v3/", 1)
		gateway.ServeHTTP(w, r)
	})

	// Writing fails only if the caller has gone.
	port.HTTP.HandleFunc("GET /version", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = fmt.Fprintf(w, `{"etcdserver":%q,"etcdcluster":%q,"storage":%[2]q}`, ServerVersion, clusterVersion)
	})
	port.HTTP.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "ok") })
	port.HTTP.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if trouble := f.trouble(); trouble != "" {
			http.Error(w, trouble, http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	})
}

// newGateway turns JSON into gRPC calls, so that both pass the same checks.
func newGateway(conn *grpc.ClientConn) *runtime.ServeMux {
	mux := runtime.NewServeMux(runtime.WithMarshalerOption(runtime.MIMEWildcard, jsonFormat))
	ctx := context.Background()
	locks, elections := recipepb.NewLockClient(conn), recipepb.NewElectionClient(conn)
	err := errors.Join(
		gw.RegisterKVHandler(ctx, mux, conn),
		gw.RegisterWatchHandler(ctx, mux, conn),
		gw.RegisterLeaseHandler(ctx, mux, conn),
		gw.RegisterClusterHandler(ctx, mux, conn),
		gw.RegisterMaintenanceHandler(ctx, mux, conn),
		gw.RegisterAuthHandler(ctx, mux, conn),
		// These replace the generated handlers above, because the later handler for a path wins.
		routeStream[etcdpb.WatchRequest, *etcdpb.WatchResponse](mux, "/v3/watch",
			etcdpb.NewWatchClient(conn).Watch),
		routeStream[etcdpb.LeaseKeepAliveRequest, *etcdpb.LeaseKeepAliveResponse](mux,
			"/v3/lease/keepalive", etcdpb.NewLeaseClient(conn).LeaseKeepAlive),
		route(mux, "/v3/lock/lock", locks.Lock),
		route(mux, "/v3/lock/unlock", locks.Unlock),
		route(mux, "/v3/election/campaign", elections.Campaign),
		route(mux, "/v3/election/proclaim", elections.Proclaim),
		route(mux, "/v3/election/leader", elections.Leader),
		route(mux, "/v3/election/observe", elections.Observe),
		route(mux, "/v3/election/resign", elections.Resign),
	)
	if err != nil {
		panic(err) // a path above is malformed
	}
	return mux
}

// handlePost gives serve a context for gRPC calls and for their answers, and writes the error that it returns.
func handlePost(mux *runtime.ServeMux, path string,
	serve func(context.Context, http.ResponseWriter, *http.Request) error) error {
	return mux.HandlePath(http.MethodPost, path, func(w http.ResponseWriter, r *http.Request, _ map[string]string) {
		plain := runtime.NewServerMetadataContext(r.Context(), runtime.ServerMetadata{})
		ctx, err := runtime.AnnotateContext(plain, mux, r, path)
		if err == nil {
			err = serve(ctx, w, r)
		}
		if err != nil {
			runtime.HTTPError(plain, mux, jsonFormat, w, r, err)
		}
	})
}

// route serves one method of the Lock or Election service.
func route[Request, Answer any](mux *runtime.ServeMux, path string,
	method func(context.Context, *Request, ...grpc.CallOption) (Answer, error)) error {
	return handlePost(mux, path, func(ctx context.Context, w http.ResponseWriter, r *http.Request) error {
		req := new(Request)
		if err := jsonFormat.NewDecoder(r.Body).Decode(req); err != nil && !errors.Is(err, io.EOF) {
			return status.Error(codes.InvalidArgument, err.Error())
		}
		// net/http notices a disconnected caller only after the body has been read.
		_, _ = io.Copy(io.Discard, r.Body)
		answer, err := method(ctx, req)
		if err != nil {
			return err
		}
		switch answer := any(answer).(type) {
		case recipepb.Election_ObserveClient:
			next := func() (proto.Message, error) { return answer.Recv() }
			runtime.ForwardResponseStream(ctx, mux, jsonFormat, w, r, next)
		case proto.Message:
			runtime.ForwardResponseMessage(ctx, mux, jsonFormat, w, r, answer)
		}
		return nil
	})
}
